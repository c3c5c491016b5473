"""Checking derivatives."""
