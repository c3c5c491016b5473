"""Loading what other programs write: tied tensors, indices of shards, and formats that have to be converted."""

import json
import os
import pickle
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_equal
from safetensors.numpy import save_file

from funcgrad.errors import FileError, ShapeError
from funcgrad.storage import load, save

A, B = np.float32([1, 2]), np.float32([[3], [4]])


def test_a_tied_tensor_comes_back_under_every_name(tmp_path):
    save_file({"embed": A, "b": B}, path := tmp_path / "m.safetensors", {"head": "embed", "tail": "embed"})
    found = load(path)
    found["tail"] += 1
    assert_equal(found, {"embed": A, "head": A, "tail": A + 1, "b": B})
    for names in ["embed"], ["head"], ["embed", "head", "tail"]:
        assert_equal(load(path, {"b": 0 * B} | dict.fromkeys(names, 0 * A)), {"b": B} | dict.fromkeys(names, A))
    with pytest.raises(ShapeError, match="also holds 'embed'"):
        load(path, {"b": B})


def test_other_metadata_is_no_tie(tmp_path):
    arrays, path = {"pt": A, "1": B}, tmp_path / "m.safetensors"
    save_file(arrays, path, {"format": "pt", "epoch": "1", "1": "pt", "author": "someone"})
    assert_equal(load(path), arrays)
    save(path, arrays)
    assert_equal(load(path), arrays)


@pytest.fixture
def index(tmp_path):
    """Writes an index beside two shards. A third lies outside their folder."""
    (folder := tmp_path / "model").mkdir()
    save_file({"a": A}, folder / "1.safetensors", {"tied": "a"})
    save_file({"a": -A, "b": B}, folder / "2.safetensors")
    save_file({"a": A}, tmp_path / "outside.safetensors")
    (folder / "cut.safetensors").write_bytes((folder / "1.safetensors").read_bytes()[:-1])

    def write(places, **metadata):
        path = folder / "model.safetensors.index.json"
        path.write_text(json.dumps({"metadata": {"total_size": 16, **metadata}, "weight_map": places}))
        return path

    return write


def test_an_index_of_shards(index):
    path = index({"a": "1.safetensors", "b": "2.safetensors"}, head="b")
    assert_equal(load(path), {"a": A, "tied": A, "b": B, "head": B})
    assert_equal(load(path, {"a": 0 * A, "b": 0 * B}), {"a": A, "b": B})


def test_a_tensor_that_the_index_omits_is_not_lost(index):
    assert_equal(load(index({"a": "2.safetensors"})), {"a": -A, "b": B})


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_shard_may_be_a_link_as_in_a_download_cache(index, tmp_path):
    (tmp_path / "model" / "link.safetensors").symlink_to("../outside.safetensors")
    assert_equal(load(index({"a": "link.safetensors"})), {"a": A})


BAD_INDICES = {
    "missing shard": ({"a": "3.safetensors"}, "'3.safetensors' is missing"),
    "missing name": ({"b": "1.safetensors"}, "'1.safetensors' lacks 'b'"),
    "damaged shard": ({"a": "cut.safetensors"}, "'cut.safetensors', it is truncated"),
    "unlisted twice": ({"tied": "1.safetensors", "b": "2.safetensors"}, "both hold 'a'"),
    "parent": ({"a": "../outside.safetensors"}, "outside the index's folder"),
    "parent on Windows": ({"a": "..\\outside.safetensors"}, "outside the index's folder"),
    "pickles": ({"a": "1.bin"}, "(?s)Convert each shard.*torch.load"),
    "no names": ({"a": 1}, "weight_map"),
    "empty": ({}, "weight_map"),
}


@pytest.mark.parametrize(("places", "message"), BAD_INDICES.values(), ids=BAD_INDICES)
def test_bad_indices(index, places, message):
    with pytest.raises(FileError, match=message):
        load(index(places))


def test_an_absolute_path_to_a_shard_is_refused(index, tmp_path):
    with pytest.raises(FileError, match="outside the index's folder"):
        load(index({"a": str(tmp_path / "outside.safetensors")}))


WRITERS = {
    "npz": lambda path: np.savez(path, array=A),
    "npy": lambda path: np.save(path, A),
    "pkl": lambda path: path.write_bytes(pickle.dumps({"array": A})),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_recipe_in_the_error_converts_the_file(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"Ann's {{best}}.{suffix}")
    with pytest.raises(FileError) as caught:
        load(path)
    exec(textwrap.dedent(caught.value.args[0].partition("\n")[2]), {})
    assert_equal(load(path.with_suffix(".safetensors")), {"array": A})


@pytest.mark.parametrize(("name", "advice"), [("m.pt", "weights_only=True"), ("m.h5", "pass that to fg.save")])
def test_other_formats_are_explained(name, advice):
    with pytest.raises(FileError, match=advice):
        load(name)
