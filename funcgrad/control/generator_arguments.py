"""Generators as arguments. They go into the tree's structure by number, so that one trace serves any of their kind."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from funcgrad.control.streams import Link
from funcgrad.core import tree
from funcgrad.core.types import Tree
from funcgrad.ops import bit_generators


class _Slot:
    def __init__(self, number: int, kind: str) -> None:
        self.number, self.kind = number, kind

    def __call__(self) -> NoReturn:
        """A tree keeps what is callable in its structure."""
        raise AssertionError

    def __repr__(self) -> str:
        return f"Generator({self.kind})"


_slot = functools.cache(_Slot)


def _is_generator(x: Any) -> bool:
    return (
        type(x).__name__ == "Generator"
        and type(x) is np.random.Generator
        and bool(bit_generators.kind_of(x.bit_generator))
    )


def taken_out(arguments: Tree) -> tuple[Tree, tuple[Any, ...]]:
    """The arguments with a slot for each generator, and the generators. Those with one bit generator count as one."""
    leaves, treedef = tree.flatten(arguments)
    found: dict[int, tuple[int, Any]] = {}
    for i, x in enumerate(leaves):
        if _is_generator(x):
            number, _ = found.setdefault(id(x.bit_generator), (len(found), x))
            leaves[i] = _slot(number, type(x.bit_generator).__name__)
    return tree.unflatten(treedef, leaves) if found else arguments, tuple(x for _, x in found.values())


def put_back(treedef: tree.TreeDef, generators: Sequence[Any]) -> tree.TreeDef:
    statics = ((i, generators[x.number] if type(x) is _Slot else x) for i, x in treedef.statics)
    return treedef._replace(statics=tuple(statics))


def stand_ins(generators: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
    """Copies to trace with, and by the id of each one's bit generator the original's.

    They tell an argument from the same generator under another name, which it may not be in a later call.
    """
    copies = [*map(copy.deepcopy, generators)]
    return copies, {id(a.bit_generator): b.bit_generator for a, b in zip(copies, generators, strict=True)}


def relinked(links: Sequence[Link], stood_in: Sequence[Any], generators: Sequence[Any]) -> Sequence[Link]:
    """The links, with a call's generators in place of the bit generators that stood in for them."""
    if not generators:
        return links
    given = {id(bits): generator.bit_generator for bits, generator in zip(stood_in, generators, strict=True)}
    return [Link(given.get(id(bits), bits), position, outer) for bits, position, outer in links]
