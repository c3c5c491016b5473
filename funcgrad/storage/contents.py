"""What a file holds in either format. A reader raises ValueError with the cause, and `load` adds the file's name."""

from typing import Any, NamedTuple

import numpy as np

VERSION = 1
DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


class Contents(NamedTuple):
    """By leaf name: C-ordered arrays in the machine's byte order, and text for what an array cannot say."""

    arrays: dict[str, np.ndarray]
    notes: dict[str, str]
    metadata: dict[str, Any]  # another program's

    def ties(self) -> dict[str, str]:
        """The further names of arrays. PyTorch's writers store a shared tensor once, and the rest as metadata."""
        return {
            name: stored
            for name, stored in self.metadata.items()
            if type(stored) is str and stored in self.arrays and name not in self.arrays
            # Neither {"format": "pt"} nor {"epoch": "1"} is a tie, whatever the arrays are called.
            if name != "format" and (name.isdecimal() or not stored.isdecimal())
        }


def check_version(version: Any) -> None:
    if str(version) != str(VERSION):
        raise ValueError(
            f"it has format version {version!r:.40}, and this funcgrad reads version {VERSION}. If a later release "
            "wrote it, upgrade funcgrad"
        )
