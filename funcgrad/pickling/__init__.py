"""Sending transformed functions to other processes."""
