"""Computing some values of a graph that is still being staged, without repeating the work done for earlier ones."""

import collections
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from funcgrad.core.errors import blame
from funcgrad.core.graph import Atom, Literal, Node, Var, muted
from funcgrad.core.integers import check_growth
from funcgrad.core.nans import replayed_source, watching_nans
from funcgrad.core.scopes import running
from funcgrad.core.tracer import bind, capturing, is_traced
from funcgrad.core.types import Array
from funcgrad.ops.casts import strong

T = TypeVar("T")

_MEMORY = 128 << 20  # bytes of earlier values to keep
_FEWEST = 32  # values to keep, however large they are


def quietly(f: Callable[..., T], *args: Any) -> T:
    """Call `f` out of sight of the running traces, with no prints and no floating-point checks."""

    def call() -> T:
        muted.set(True)
        running.set(())
        watching_nans.set(False)
        with capturing(None), np.errstate(all="ignore"):
            return f(*args)

    return contextvars.copy_context().run(call)


class Replay:
    """The values of a growing list of nodes. `source` gives that of an input, or None if it has none."""

    def __init__(self, nodes: Sequence[Node], source: Callable[[Var], Array]) -> None:
        self._nodes, self._source = nodes, source
        self._makers: dict[Atom, int] = {}
        self._seen = self._bytes = 0
        self._recent: collections.OrderedDict[Atom, Array] = collections.OrderedDict()

    def maker(self, atom: Atom) -> Node | None:
        for i in range(self._seen, len(self._nodes)):
            self._makers.update(dict.fromkeys(self._nodes[i].outputs, i))
        self._seen = len(self._nodes)
        return self._nodes[self._makers[atom]] if atom in self._makers else None

    def value(self, var: Var, allowed: Callable[[Node], bool] = lambda _: True) -> Array:
        """None if it needs an input that has no value, or a node that is not allowed."""
        values = self._values([var], allowed)
        return None if values is None else values[var]

    def perform(self, node: Node) -> None:
        """Run a node for the error that it may raise, if its inputs have values."""
        if (values := self._values(node.inputs, lambda _: True)) is not None:
            quietly(self._run, [node], values, collections.Counter(node.inputs))

    def _values(self, atoms: Sequence[Atom], allowed: Callable[[Node], bool]) -> dict[Atom, Array] | None:
        values: dict[Atom, Array] = {}
        uses, pending = collections.Counter(atoms), list(atoms)
        needed: set[int] = set()
        while pending:
            if (atom := pending.pop()) in values:
                continue
            if isinstance(atom, Literal):
                values[atom] = atom.value
            elif atom in self._recent:
                self._recent.move_to_end(atom)
                values[atom] = self._recent[atom]
            elif (node := self.maker(atom)) is None:
                if (given := self._source(atom)) is None:
                    return None
                values[atom] = quietly(strong, given)
            elif self._makers[atom] not in needed:
                if not allowed(node):
                    return None
                needed.add(self._makers[atom])
                uses.update(node.inputs)
                pending += node.inputs
        if needed:
            quietly(self._run, [self._nodes[i] for i in sorted(needed)], values, uses)
        return values

    def _run(self, nodes: Sequence[Node], values: dict[Atom, Array], uses: collections.Counter[Atom]) -> None:
        for node in nodes:
            operands, params = [values[atom] for atom in node.inputs], node.params
            if node.effects and any(map(is_traced, operands)):  # another graph would get a second copy of its prints
                params = {name: getattr(value, "silent", value) for name, value in params.items()}
            replayed_source.set(node.source)
            try:
                if operands and type(operands[0]) is int:
                    check_growth(node.primitive.name, operands)
                out = bind(node.primitive, operands, params)
            except Exception as error:
                blame(error, node.source)
                raise
            for var, x in zip(node.outputs, out if node.primitive.multiple else (out,), strict=True):
                values[var] = x
                self._remember(var, x)
            for atom in node.inputs:
                uses[atom] -= 1
                if not uses[atom]:
                    del values[atom]

    def _remember(self, var: Var, x: Array) -> None:
        self._bytes += _size(x) - _size(self._recent.get(var))
        self._recent[var] = x
        while self._bytes > _MEMORY and len(self._recent) > _FEWEST:
            self._bytes -= _size(self._recent.popitem(last=False)[1])


def _size(x: Array) -> int:
    return x.nbytes if type(x) is np.ndarray else 0
