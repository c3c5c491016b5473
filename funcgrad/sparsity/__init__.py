"""Sparse Jacobians and Hessians: finding the pattern, colouring it, and evaluating the entries."""
