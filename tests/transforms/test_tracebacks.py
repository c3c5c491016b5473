"""An error that leaves funcgrad shows the user's frames, and ends at the line that is at fault."""

import dataclasses
import gc
import traceback
import weakref

import numpy as np
import pytest

import funcgrad as fg


def mismatched(x):
    return np.sum(x @ np.ones((5, 2)))


def converted(x):
    return np.mean([x[0], x[1]])


def in_a_loop(x):
    return fg.scan(lambda total, row: (total + mismatched(row[None]), None), 0.0, x)[0]


def frames(f, *args):
    with pytest.raises((TypeError, ValueError)) as raised:
        f(*args)
    return [frame.name for frame in traceback.extract_tb(raised.tb)][1:]


@pytest.mark.parametrize("transform", [fg.grad, fg.jit, fg.hessian, fg.checkpoint, lambda f: fg.jit(fg.grad(f))])
def test_only_the_users_frames_remain(transform):
    assert frames(transform(mismatched), np.ones(3)) == ["mismatched"]
    assert frames(fg.vmap(transform(converted)), np.ones((2, 3))) == ["converted"]
    assert frames(transform(in_a_loop), np.ones(3)) == ["in_a_loop", "<lambda>", "mismatched"]


def test_a_bad_call_ends_at_the_call():
    assert frames(fg.grad(np.sin), 1) == frames(fg.nn.Bias(np.ones(2)), np.ones(3)) == []


def test_another_librarys_own_failure_keeps_its_frames():
    assert frames(fg.grad(lambda x: x * np.linalg.inv(np.zeros((2, 2))).sum()), 1.0)[:2] == ["<lambda>", "inv"]


def test_full_tracebacks_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("FUNCGRAD_FULL_TRACEBACKS", "1")
    assert frames(fg.grad(mismatched), np.ones(3))[-1] == "matmul"


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def its_own_cause():
    error = ValueError()
    error.__cause__ = error
    return error


@pytest.mark.parametrize("make", [lambda: FrozenError(1), its_own_cause, lambda: ExceptionGroup("", [KeyError()])])
def test_an_unusual_error_comes_out_as_itself(make):
    def failing(x):
        raise error

    error = make()
    with pytest.raises(type(error)) as raised:
        fg.grad(failing)(np.ones(2))
    assert raised.value is error
    assert traceback.extract_tb(raised.tb)[-1].name == "failing"


def test_a_failed_calls_locals_last_as_long_as_its_error():
    def failing(x):
        local = np.ones(2)
        references.append(weakref.ref(local))
        raise KeyError

    references = []
    gc.disable()
    try:
        fg.grad(failing)(1.0)
    except KeyError as error:
        assert error.__traceback__.tb_next.tb_frame.f_locals["local"] is references[0]()
    finally:
        gc.enable()
    assert references[0]() is None
