"""Saving and loading, in both formats."""

import contextlib
import dataclasses
import errno
import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import funcgrad as fg
from funcgrad import nn, optim
from funcgrad.errors import ArgumentError, FileError, ShapeError
from funcgrad.storage import load, save

FILES = Path(__file__).parent / "files"
SUFFIXES = ["safetensors", "json"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits, modes and links")


@pytest.fixture(params=SUFFIXES)
def path(request, tmp_path):
    return tmp_path / f"modèle 1.{request.param}"


def assert_same_bits(got, want):
    (got, structure), (want, expected) = (fg.tree.flatten(x, lambda x: type(x) in (str, bool)) for x in (got, want))
    assert structure == expected
    for a, b in zip(got, want, strict=True):
        assert type(a) is type(b)
        if isinstance(b, np.random.Generator):
            assert a.bytes(16) == b.bytes(16)
        elif type(b) in (int, str):
            assert a == b
        else:
            a, b = np.asarray(a), np.asarray(b)
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def version_1_tree():
    """What the two `version_1` files hold. Every release must open them, so never write them again."""
    layer = nn.Linear(np.float32([[0.1, -2], [1e20, -0.0]]), np.float32([1, 3]))
    return {
        "layer": layer,
        "frozen": nn.freeze(nn.Bias(np.float16([0.5]))),
        "state": optim.sgd(0.1, 0.9).init(layer),
        "special": np.uint64([0x7FF8 << 48, 0xFFF8 << 48 | 5, 0xFFF0 << 48]).view(float),
        "others": [7, 2**70, 0.25, 1 - 2j, True, "naïve", np.uint64([2**64 - 1])],
        "rng": np.random.default_rng(1),
        "a.b": {"重み": np.zeros((0, 2), np.int8)},
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_version_1_still_opens(suffix):
    assert_same_bits(load(FILES / f"version_1.{suffix}", version_1_tree()), version_1_tree())


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"])
def test_any_bits_in_any_layout_come_back(path, dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(4800), dtype).reshape(3, -1)
    tree = [x, x.T, x[::-1, ::7], np.broadcast_to(x[0, :2], (2, 2)), x[:0], x[0, 0], x[0, 0, ...], x[:, :9] == x[0, :9]]
    save(path, tree)
    loaded = load(path, tree)
    assert_same_bits(loaded, tree)
    assert all(leaf.flags.writeable for leaf in loaded if isinstance(leaf, np.ndarray))


def test_awkward_floats_come_back(path):
    # 0x15AE43FD prints as 7.038531e-26, which a double rounds to the next float32.
    tree = np.uint32([0x7F800001, 0xFFC00000, 0x7F800000, 0x80000000, 1, 0x7F7FFFFF, 0x15AE43FD]).view(np.float32)
    save(path, tree)
    assert_same_bits(load(path, tree), tree)


def test_big_endian_arrays_keep_their_values(path):
    tree = {"x": np.array([1.5, -2], ">f4")}
    save(path, tree)
    assert_array_equal(load(path, tree)["x"], np.float32([1.5, -2]), strict=True)


def test_values_come_from_the_file_and_freezing_from_like(path):
    save(path, [nn.freeze(nn.Bias([1.0])), nn.Bias([2.0]), np.float32(3), 2**64, True, "saved"])
    loaded = load(path, [nn.Bias([0.0]), nn.freeze(nn.Bias([0.0])), 0.0, 0, False, ""])
    assert_same_bits(loaded, [nn.Bias([1.0]), nn.freeze(nn.Bias([2.0])), np.float32(3), 2**64, True, "saved"])


@pytest.mark.parametrize("kind", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_a_generator_carries_on_and_spawns_as_it_would_have(path, kind):
    rng = np.random.Generator(getattr(np.random, kind)(2**100))
    rng.random(dtype=np.float32), rng.spawn(2)  # half of a 64-bit draw is now waiting
    save(path, {"rng": rng})
    loaded = load(path, {"rng": np.random.default_rng()})["rng"]
    assert_array_equal(loaded.random(5, np.float32), rng.random(5, np.float32))
    assert loaded.spawn(1)[0].random() == rng.spawn(1)[0].random()


def test_without_like_the_names_are_dotted_paths(path):
    layer = nn.Bias([1.0])
    save(path, {"layers": [nn.freeze(layer)], "opt": optim.adam(1).init(layer), "x.вес": 2.0, "none": None, "f": len})
    flat = load(path)
    assert sorted(flat) == ["layers.0.b", "opt.count", "opt.mu.b", "opt.nu.b", "x.вес"]
    assert_array_equal(flat["x.вес"], np.array(2.0), strict=True)
    save(path, flat)
    assert load(path).keys() == flat.keys()


KEYS = st.sampled_from(["a", "b", "a.b", "'a.b'", "", ".", "0", 0, "0.0", 0.5, "5", "é", "e\u0301", "__metadata__"])


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=60)
@given(st.dictionaries(KEYS, st.recursive(st.just(0), lambda inner: st.dictionaries(KEYS, inner), max_leaves=5)))
def test_leaves_never_share_a_name(tmp_path_factory, suffix, like):
    path, (leaves, structure) = tmp_path_factory.getbasetemp() / f"keys.{suffix}", fg.tree.flatten(like)
    tree = fg.tree.unflatten(structure, range(1, len(leaves) + 1))
    save(path, tree)
    assert load(path, like) == tree


def test_colliding_keys_are_quoted(path):
    save(path, {"a.b": 1, "a": {"b": 2}})
    assert load(path) == {"'a.b'": 1, "a.b": 2}


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.zeros(2), "v": [0.0]}, "lacks 'v.0'"),
        ({}, "also holds 'w'"),
        ({"w": np.zeros((1, 2))}, r"float64\[2\] at 'w', where the tree has float64\[1,2\]"),
        ({"w": np.zeros(2, np.float32)}, r"has float32\[2\]"),
        ({"w": 0.0}, r"has float64\[\]"),
        ({"w": np.random.default_rng()}, "has a Generator"),
    ],
)
def test_another_model_is_refused(path, like, message):
    save(path, {"w": np.ones(2)})
    with pytest.raises(ShapeError, match=f"{path.name}.*{message}"):
        load(path, like)


def test_what_cannot_be_saved_leaves_the_file_alone(path):
    save(path, [1.0])
    with pytest.raises(ArgumentError, match="the leaf 'set' must hold numbers"):
        save(path, {"set": {1, 2}})
    with pytest.raises(ArgumentError, match="MaskedArray"):
        save(path, np.ma.array([1.0], mask=True))
    with pytest.raises(ArgumentError, match="is traced"):
        fg.grad(lambda x: save(path, [x]))(2.0)
    with pytest.raises(ArgumentError, match="the path comes first"):
        save([2.0], path)
    assert load(path, [0.0]) == [1.0]


def test_bad_paths(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        load(path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        save(path.parent / "nowhere" / path.name, 1.0)
    with pytest.raises(FileError, match=r"must end in \.safetensors or \.json"):
        save(path.with_suffix(".pt"), 1.0)


@posix_only
@pytest.mark.parametrize("killed", [False, True], ids=["no room", "killed"])
def test_a_save_that_stops_half_way_leaves_the_previous_file(path, killed):
    save(path, [1.0])
    code = f"""
import resource, signal, sys, numpy, funcgrad.storage, safetensors.numpy
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
funcgrad.storage.save(sys.argv[1], numpy.ones(9999))
"""
    child = subprocess.run([sys.executable, "-Bc", code, path], capture_output=True, text=True)
    assert load(path, [0.0]) == [1.0]
    if killed:
        assert child.returncode == -signal.SIGXFSZ
    else:
        assert all(part in child.stderr.splitlines()[-1] for part in ("OSError", os.strerror(errno.EFBIG), path.name))
        assert [*path.parent.iterdir()] == [path]


def test_the_new_file_is_on_disk_before_it_replaces_the_old(path, monkeypatch):
    save(path, 1.0)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, load(path, 0.0))))
    save(path, np.ones(9))
    assert synced == [(path.stat().st_size, 1.0)]


@posix_only
@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch, failure):
    def full_sync(file, command):
        commands.append(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    path, commands = tmp_path / "x.json", []
    save(path, 1.0)
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", full_sync)
    with pytest.raises(OSError) if failure == errno.EIO else contextlib.nullcontext():
        save(path, 2.0)
    assert (commands, load(path, 0.0)) == ([51], 1.0 if failure == errno.EIO else 2.0)


def test_the_draft_is_private_except_on_windows_where_the_file_would_stay_so(tmp_path, monkeypatch):
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: (modes.append(mode), mkdir(path, mode)))
    save(tmp_path / "x.json", 1.0)
    assert modes == [0o777 if os.name == "nt" else 0o700]
    assert os.listdir(tmp_path) == ["x.json"]


def test_a_registered_dataclass_is_named_by_position(path):
    pair = dataclasses.make_dataclass("Pair", ["both"])
    fg.tree.register(pair, lambda x: (x.both, None), lambda _, both: pair(both))
    save(path, pair((1.0, 2.0)))
    assert load(path) == {"0": 1.0, "1": 2.0}


@posix_only
def test_saving_keeps_links_and_modes(path):
    link, ordinary = path.with_stem("latest"), path.with_name("ordinary")
    ordinary.touch()
    save(path, 1.0)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    save(link, 2.0)
    assert (load(path, 0.0), path.stat().st_mode & 0o777) == (2.0, 0o640)


def test_a_truncated_file_is_refused(path):
    whole = (FILES / f"version_1{path.suffix}").read_bytes()
    for size in range(0, len(whole) - 2, 23):
        path.write_bytes(whole[:size])
        with pytest.raises(FileError, match=f"{path.name}: it is truncated"):
            load(path)


def test_a_flipped_bit_in_safetensors_is_never_read_as_data(tmp_path):
    path, whole = tmp_path / "x.safetensors", (FILES / "version_1.safetensors").read_bytes()
    refusals = []
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :])
        try:
            assert_same_bits(load(path, version_1_tree()), version_1_tree())
        except (FileError, ShapeError) as error:
            refusals.append(str(error))
    assert len(refusals) > 0.9 * len(whole) and all(path.name in message for message in refusals)


def with_header(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + data


BAD_SAFETENSORS = {
    "later": (with_header({"__metadata__": {"funcgrad.version": "2"}}), "version '2'.*upgrade funcgrad"),
    "huge header": (struct.pack("<Q", 2**62) + b"{}", "damaged"),
    "huge array": (with_header({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}), "damaged"),
    "huge and empty": (with_header({"x": {"dtype": "F32", "shape": [0, 2**62], "data_offsets": [0, 0]}}), "too big"),
    "nested": (with_header('{"x":' * 100_000), "damaged"),
    "float8": (with_header({"x": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}, b"0"), "NumPy lacks"),
    "pickle": (b"\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00]\x94K\x01a.", "not a safetensors file"),
}


@pytest.mark.parametrize(("content", "message"), BAD_SAFETENSORS.values(), ids=BAD_SAFETENSORS)
def test_bad_safetensors(tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(FileError, match=rf"bad\.safetensors: .*{message}"):
        load(tmp_path / "bad.safetensors")


def test_the_safetensors_library_reads_what_was_saved(tmp_path):
    from safetensors.numpy import load_file

    save(tmp_path / "x.safetensors", {"head": nn.Bias([1.0, 2.0])})
    assert load_file(tmp_path / "x.safetensors")["head.b"].tolist() == [1, 2]


BAD_JSON_EDITS = {
    "later": ('"funcgrad": 1', '"funcgrad": 2', "version 2.*upgrade funcgrad"),
    "foreign": ('"funcgrad"', '"other"', "fg.save did not write it"),
    "no notes": ('"notes"', '"nodes"', 'an object "notes"'),
    "huge": ("[2, 2]", "[1000000000000, 1000000]", "'layer.w' is damaged: 4 numbers do not fill"),
    "negative": ("[2, 2]", "[-2, -2]", "is not a shape"),
    "nested": ("[2, 2]", "[" * 100_000 + "]" * 100_000, "nested far too deeply"),
    "objects": ('"float16"', '"object"', "one of the dtypes"),
    "repeated": ('"layer.b"', '"layer.w"', "'layer.w' is repeated"),
    "null": ("[0.5]", "[null]", "None is not a value of dtype float16"),
    "bare NaN": ("[0.5]", "[NaN]", 'Write "nan", in quotes'),
    "overflow": ("[0.5]", "[1e9]", "overflow"),
    "not a NaN": ("[0.5]", '["nan:1"]', "is not a NaN"),
    "fraction": ("[7]", "[7.5]", "7.5 is not a value of dtype int64"),
    "rounded": ('"18446744073709551615"', "1.8e19", "is not a value of dtype uint64"),
    "out of range": ('"18446744073709551615"', "-1", "out of bounds"),
    "note": ("text:", "code:", "does not fit the leaf"),
    "generator": ("PCG64", "seed", "Generator's state is damaged"),
    "pool": ('pool_size\\": 4', 'pool_size\\": 4000000000', "Generator's state is damaged"),
}


@pytest.mark.parametrize(("old", "new", "message"), BAD_JSON_EDITS.values(), ids=BAD_JSON_EDITS)
def test_bad_json(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text((FILES / "version_1.json").read_text("utf-8").replace(old, new, 1), "utf-8")
    with pytest.raises(FileError, match=rf"bad\.json: .*{message}"):
        load(tmp_path / "bad.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spelling", ["1 for 1.0", "1.0 for 1"])
def test_json_is_strict_and_survives_an_editor(tmp_path, encoding, spelling):
    path = tmp_path / "edited.json"
    save(path, version_1_tree())
    integer = float if spelling == "1.0 for 1" else int
    document = json.loads(path.read_text("utf-8"), parse_constant=pytest.fail, parse_int=integer)
    text = json.dumps(document, indent="\t", sort_keys=True)
    text = text.replace(".0,", ",").replace(".0\n", "\n") if spelling == "1 for 1.0" else text
    path.write_text(text, encoding, newline="\r\n")
    assert_same_bits(load(path, version_1_tree()), version_1_tree())


def test_a_generator_positioned_outside_its_buffer_is_refused(tmp_path):
    path = tmp_path / "rng.json"
    save(path, np.random.Generator(np.random.Philox(0)))
    path.write_text(path.read_text().replace('buffer_pos\\": 4', 'buffer_pos\\": -99999999'))
    with pytest.raises(FileError, match="Generator's state is damaged"):
        load(path)
