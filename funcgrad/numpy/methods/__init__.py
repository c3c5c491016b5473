"""The operators, methods and protocols that tracers have in common with arrays."""
