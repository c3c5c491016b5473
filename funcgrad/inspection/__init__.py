"""Seeing what a function became."""
