"""Generated code stays within its memory."""

import pytest

from tests.soundness.workloads import in_own_process, posix


@posix
def test_kernels_between_guard_pages():
    code = """
        import pytest
        plugins = ["-p", "tests.soundness.guard_pages", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
        sys.stdout = sys.stderr
        strips = "tests/compiler/test_strips.py::test_cells_of_an_ordinary_size"
        sys.exit(pytest.main([*plugins, "tests/soundness/awkward_sizes.py", strips]))
    """
    in_own_process(code)


@posix
def test_guard_pages_catch_a_buffer_that_is_too_short():
    code = """
        import faulthandler, resource
        from tests.soundness import guard_pages
        faulthandler.enable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        guard_pages.pytest_configure()
        guard_pages._rng.random, empty = lambda: 0, guard_pages._empty
        guard_pages._empty = lambda size, dtype: empty(size - 1, dtype)
        fg.jit(lambda x: x - x.sum(0))(np.ones((9, 40)))
    """
    with pytest.raises(AssertionError, match=r"Segmentation fault|Bus error"):
        in_own_process(code)
