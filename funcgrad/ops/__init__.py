"""The primitives, one file per family, with each one's rules side by side.

Rules are written in NumPy, which tracers follow, so derivatives of any order need no further code.
"""
