"""What the stand-ins for SciPy's solvers share. SciPy runs on plain values, and derivatives are attached afterwards."""
