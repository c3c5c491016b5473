"""Threads and forked children."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.soundness.workloads import WORKLOADS, check, in_own_process, posix


def test_eight_threads_compile_and_run_everything_at_once():
    def work(seed):
        rng = np.random.default_rng(seed)
        start.wait()
        for workload in WORKLOADS + random.Random(seed).sample(WORKLOADS, len(WORKLOADS)):
            check(workload, rng.normal(size=5 + seed % 2))

    start, interval = threading.Barrier(8), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


@posix
def test_children_forked_while_another_thread_imports_traces_and_compiles():
    code = """
        import time
        from tests.soundness.workloads import check, compiled, own_rules
        def work():
            for size in range(1, 10_000):
                for workload in compiled, own_rules:
                    if stop:
                        return
                    check(workload, np.linspace(0, 1, size))
        stop, thread = False, threading.Thread(target=work)
        np.testing.assert_equal(0, 0)  # Python does not protect NumPy's lazy imports from a fork
        np.random.default_rng()
        thread.start()
        for i in range(6):
            time.sleep(0.01 * i)
            if not (child := os.fork()):
                signal.alarm(60)
                check(compiled, np.ones((2, 2)))
                os._exit(0)
            print(os.waitpid(child, 0)[1])
        stop = True
    """
    assert in_own_process(code) == ["0"] * 6
