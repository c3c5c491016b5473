"""What the stages hand to each other: lazy arrays, the plan, LLVM text, and the machine that they are for."""
