"""Property tests draw the same examples on every run, and leave no database behind."""

from hypothesis import settings

settings.register_profile("funcgrad", derandomize=True, deadline=None, database=None)
settings.load_profile("funcgrad")


def pytest_configure(config):
    """The interpreter's right answers would otherwise hide a fault of the compiler."""
    config.addinivalue_line("filterwarnings", "error::funcgrad.errors.CompileWarning")
