"""Machine code that is kept between processes."""

import os
import subprocess
import sys

import pytest

from funcgrad.compiler.runtime import disk_cache

PROGRAM = """
import numpy as np, funcgrad as fg
from funcgrad.compiler.runtime import linker
compiles, original = [], linker._object_code
linker._object_code = lambda text: compiles.append(1) or original(text)
x = np.linspace(0, 1, 100_000)
slope = fg.jit(fg.grad(lambda x: fg.while_loop(lambda s: s < 1e6, lambda s: 2 * s, np.sum(np.sin(x)))))(x)
assert np.allclose(slope, 32 * np.cos(x))
print(len(compiles))
"""


def start(folder):
    environment = {**os.environ, "FUNCGRAD_CACHE_DIR": str(folder), "PYTHONHASHSEED": "random"}
    return subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, stdout=subprocess.PIPE, text=True)


def compiles(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return int(output)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "_room", 0)
    return tmp_path / "cache"


def fetch(key, code):
    return disk_cache.cached(key, lambda: code)


@pytest.mark.slow
def test_a_later_process_compiles_nothing(folder):
    assert max(map(compiles, [start(folder) for _ in range(2)])) > 0
    assert compiles(start(folder)) == 0


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:20] + b"x" + b[21:], lambda b: b * 2])
def test_a_damaged_entry_is_replaced(folder, damage):
    assert fetch("key", b"first code") == fetch("key", b"unused") == b"first code"
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch("key", b"second") == fetch("key", b"unused") == b"second"


def test_an_entry_under_another_name_is_not_used(folder):
    fetch("a", b"for a")
    (first,) = folder.iterdir()
    fetch("b", b"for b")
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert fetch("b", b"again") == b"again"


@pytest.mark.skipif(sys.platform == "win32", reason="it has access lists instead")
def test_entries_are_private(folder):
    fetch("key", b"first")
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert fetch("key", b"second") == b"second"


def test_a_folder_that_cannot_be_written(folder):
    folder.write_text("a file is in the way")
    assert (fetch("key", b"first"), fetch("key", b"second")) == (b"first", b"second")


def test_a_full_disk_leaves_no_draft(folder, monkeypatch):
    def full(*_):
        raise OSError("no space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert fetch("key", b"code") == b"code" and not [*folder.iterdir()]


def test_it_keeps_to_its_size_and_to_its_own_files(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 10_000)
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(20_000))
    for i in range(40):
        fetch(str(i), bytes(1000))
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert 25_000 < sum(entry.stat().st_size for entry in folder.iterdir()) <= 30_000
    assert (fetch("39", b"new"), fetch("0", b"new")) == (bytes(1000), b"new")


def test_an_empty_setting_turns_it_off(monkeypatch):
    monkeypatch.setenv("FUNCGRAD_CACHE_DIR", "")
    assert disk_cache.folder() is None
    assert (fetch("key", b"first"), fetch("key", b"second")) == (b"first", b"second")
