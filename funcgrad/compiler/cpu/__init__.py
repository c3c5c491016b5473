"""The third stage: a plan becomes vectorised LLVM text."""
