"""The data structures that the stages share: lazy arrays, the plan, LLVM text, and the target machine."""
