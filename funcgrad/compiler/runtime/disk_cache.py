"""Object code, kept between processes. Whatever goes wrong with an entry costs a compile and nothing else."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

MAX_BYTES = 256 << 20
_PREFIX = "funcgrad-code-"  # of entries and their drafts. No other file is ever removed
_CHECKSUM = 16  # bytes

_room = 0  # the bytes that this process may add before it looks at the folder's size again


def folder() -> Path | None:
    setting = os.environ.get("FUNCGRAD_CACHE_DIR")
    if setting is None:
        return platformdirs.user_cache_path("funcgrad", appauthor=False)
    return Path(setting).expanduser() if setting else None


def _checksum(path: Path, code: bytes) -> bytes:
    return xxh3_128_digest(path.name.encode() + code)


def _is_private(status: os.stat_result) -> bool:
    """An entry is run as machine code, so no other user may have written it. Windows has access lists instead."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _read(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        entry = file.read() if _is_private(status) and status.st_size <= MAX_BYTES else b""
    if entry[:_CHECKSUM] != _checksum(path, code := entry[_CHECKSUM:]):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # the entries that were used longest ago are removed first
    return code


def _write(path: Path, code: bytes) -> None:
    global _room
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=_PREFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    if (_room := _room - len(code)) < 0:
        _room = MAX_BYTES // 8
        _trim(path.parent, MAX_BYTES - _room)


def _trim(place: Path, size: int) -> None:
    entries = []
    for path in place.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # another process may be removing it
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (size := size - status.st_size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def cached(key: str, compile_code: Callable[[], bytes]) -> bytes:
    """The code that was stored for `key`, or else `compile_code()`, which is then stored."""
    path = code = None
    with contextlib.suppress(OSError, RuntimeError):  # the latter if the user has no home
        if place := folder():
            code = _read(path := place / f"{_PREFIX}{xxh3_128_hexdigest(key.encode())}")
    if code is None:
        code = compile_code()
        if path:
            with contextlib.suppress(OSError):
                _write(path, code)
    return code
