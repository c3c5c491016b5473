"""The primitives of `funcgrad.random`. All are elementwise, and each is one formula for NumPy and native code alike."""
