"""The first stage: a graph becomes a plan, whose kernels are fused as they are made."""
