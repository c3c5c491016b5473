"""What funcgrad relies on although other libraries do not promise it. A failure names the module to mend."""

import ctypes
import functools
import importlib
import inspect
import re
from pathlib import Path

import attrs
import numpy as np
import pandas as pd
import pytest

import funcgrad as fg
from funcgrad.watching import objects


@pytest.mark.parametrize(("name", "place"), [("FromAny", 69), ("Return", 76), ("Empty", 184)])
def test_the_compilers_entry_knows_the_places_in_numpys_c_api(name, place):
    header = Path(np.get_include(), "numpy", "__multiarray_api.h").read_text()
    assert int(re.search(rf"#define PyArray_{name}\s.*?PyArray_API\[(\d+)\]", header, re.DOTALL)[1]) == place
    assert type(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API).__name__ == "PyCapsule"


def test_the_compilers_entry_knows_the_first_fields_of_an_array():
    class Fields(ctypes.Structure):
        _fields_ = ("data", ctypes.c_void_p), ("rank", ctypes.c_int), ("shape", ctypes.POINTER(ctypes.c_int64))

    x = np.zeros((2, 3))
    fields = Fields.from_address(id(x) + object.__basicsize__)
    assert (fields.data, fields.rank, fields.shape[:2]) == (x.ctypes.data, 2, [2, 3])


def test_dispatch_knows_numpys_marker_for_a_missing_argument():
    missing = inspect.signature(np.sum).parameters["keepdims"].default
    assert fg.vjp(lambda x: np.sum(x, keepdims=missing), np.ones(2))[0].shape == ()


def test_dispatch_knows_the_ufunc_behind_a_plain_arrays_clip():
    assert fg.grad(lambda low: np.arange(3.0).clip(low, 9).sum())(1.5) == 2


def test_untraced_finds_a_lent_array_as_the_base_of_all_its_views():
    class Lender:
        owner = np.zeros(4)
        __array_struct__ = owner.__array_struct__

    lent = np.asarray(Lender())
    assert lent[1:][1:].base is lent
    assert Lender.owner[1:][1:].base is Lender.owner


@pytest.mark.parametrize("shape", [(3, 3), (3, 4), (4, 3), (2, 9), (9, 2)])
def test_spectra_knows_which_entries_lapack_makes_real(shape):
    a = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    square = a[: min(shape), : min(shape)]
    vectors = np.linalg.eig(square)[1]
    anchors = (
        u[0] if shape[0] < shape[1] else vh[:, 0],
        np.linalg.eigh(square, "L")[1][0],
        np.linalg.eigh(square, "U")[1][-1],
        np.take_along_axis(vectors, abs(vectors).argmax(0)[None], 0)[0],
    )
    np.testing.assert_allclose(np.imag(anchors), 0, atol=1e-14)


def test_tree_can_pass_a_static_field_off_as_one_of_attrs():
    record = attrs.frozen(type("Record", (), {"size": fg.static(default=4), "weight": attrs.field(default=1.0)}))
    assert (record().size, fg.tree.leaves(record())) == (4, [1.0])


def test_watching_sees_the_entries_of_a_cache_through_the_garbage_collector():
    for maxsize in (None, 2):
        cached = functools.lru_cache(maxsize)(lambda key: [key])
        entry = cached(1)
        assert any(x is entry for x in objects.cache_entries(cached))


def test_watching_knows_what_pandas_changes_when_a_column_is_read():
    frame, traces = pd.DataFrame({"a": [1.0, 2.0]}), []
    f = fg.jit(lambda x: (traces.append(None), x * frame["a"].to_numpy())[1])
    f(1.0)
    count, _column = len(traces), frame["a"]
    f(1.0)
    assert len(traces) == count
