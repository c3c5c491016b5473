"""Replacing a file in one step, with the permissions that writing into it would have left."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform != "win32":
    import fcntl


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
        if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
            try:
                fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as on a network drive
                    raise


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` if the block finishes."""
    folder = target.parent / f".saving-{os.urandom(6).hex()}"
    draft, ordinary = folder / "draft", folder / "ordinary"
    # On Windows a file takes its folder's access list and keeps it when moved, so the folder must not be private.
    folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
    try:
        yield draft
        _flush(draft)  # or a power cut could keep the rename and lose the contents
        if sys.platform != "win32":
            ordinary.touch()  # safetensors makes private files; this one shows what the umask allows
            draft.chmod((target if target.exists() else ordinary).stat().st_mode)
        draft.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
