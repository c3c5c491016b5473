"""Rewriting a graph that has complex values as one on their real and imaginary parts."""
