"""Making the C library's allocator reuse the memory of large temporary arrays.

At first glibc gets each large block from the system, and hands it back when it is freed. Faulting its pages in again
then takes longer than the arithmetic on them. Once glibc has freed a block of some size, it serves blocks up to that
size from its heap, and keeps twice as much freed memory for reuse (see `M_MMAP_THRESHOLD` in `man mallopt`).
"""

import numpy as np

_BLOCK_BYTES = 31 << 20  # glibc ignores a block of 32 MiB or more


def raise_mmap_threshold() -> None:
    """Allocate one large block and free it. Its pages are never touched, so with any allocator it takes no memory."""
    np.empty(_BLOCK_BYTES, np.uint8)
