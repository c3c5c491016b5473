"""`make_graph`: a function's staged program, as text and as a Graphviz drawing."""

import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from funcgrad.core import tree
from funcgrad.core.graph import Atom, Graph, Literal, Node
from funcgrad.core.types import Array
from funcgrad.ops.families import types_of
from funcgrad.transforms import boundary
from funcgrad.transforms.printing import print_p
from funcgrad.transforms.public import public
from funcgrad.transforms.rules import Rules
from funcgrad.transforms.staging import stage
from funcgrad.transforms.wrappers import wraps

_MAX_DRAWN = 3000  # boxes and arrows. Graphviz takes minutes over many more, so the listing is shown instead
_UNSHOWN = "error", "message", "source"  # parameters that say how a check fails


def _text(value: Any) -> str:
    if isinstance(value, slice):
        return ":".join("" if i is None else str(i) for i in (value.start, value.stop, value.step)).removesuffix(":")
    return f"({', '.join(map(_text, value))})" if type(value) is tuple else str(value)


def _quoted(text: str) -> str:
    """A DOT string that Graphviz shows literally: it would read backslash escapes and HTML entities."""
    for special, plain in (("\\", "\\\\"), ('"', '\\"'), ("&", "&amp;"), ("\n", "\\n")):
        text = text.replace(special, plain)
    return '"' + "".join(c if c.isprintable() else " " for c in text) + '"'


def _title(node: Node) -> str:
    if node.primitive is print_p:
        return f"{print_p.name}[{node.params['message']!r}]"
    shown = [
        f"{k}={_text(v)}" for k, v in sorted(node.params.items()) if not isinstance(v, Graph) and k not in _UNSHOWN
    ]
    return node.primitive.name + (f"[{', '.join(shown)}]" if shown else "")


def _bodies(node: Node) -> list[tuple[str, Graph]]:
    values = ((key, value.graph if isinstance(value, Rules) else value) for key, value in node.params.items())
    return [(key, value) for key, value in values if isinstance(value, Graph)]


class StagedProgram:
    """What `make_graph` returns. It prints as a listing, and draws itself in Jupyter if Graphviz is installed."""

    def __init__(self, name: str, graph: Graph, input_names: Sequence[str]) -> None:
        self._name, self._graph = name, graph
        self._input_names = dict(zip(graph.inputs, input_names, strict=True))

    def __repr__(self) -> str:
        return "\n".join(self._listing(self._name, self._graph, {}))

    def _listing(self, title: str, graph: Graph, names: dict[Atom, str]) -> Iterator[str]:
        def use(atom: Atom) -> str:
            if isinstance(atom, Literal):
                return f"constant {atom.type}" if atom.type.shape else str(atom.value)
            return names.setdefault(atom, f"v{len(names)}")

        def declare(atoms: Sequence[Atom]) -> str:
            return ", ".join(f"{use(atom)}: {atom.type}" for atom in atoms)

        yield f"{title}({declare(graph.inputs)}):"
        for node in graph.nodes:
            yield f"  {declare(node.outputs)} = {_title(node)}({', '.join(map(use, node.inputs))})"
            for key, body in _bodies(node):
                yield from (f"    {line}" for line in self._listing(key, body, names))
        yield f"  return {', '.join(map(use, graph.outputs))}"

    def to_dot(self) -> str:
        """The program in Graphviz's DOT language."""
        return "\n".join(["digraph {", "node [shape=box]", *self._statements(self._name, self._graph, "n"), "}"])

    def _statements(self, title: str, graph: Graph, prefix: str) -> Iterator[str]:
        makers: dict[Atom, str] = {}

        def edges(atoms: Sequence[Atom], target: str) -> Iterator[str]:
            for i, atom in enumerate(atoms):
                if isinstance(atom, Literal):
                    makers[atom] = f"{target}_c{i}"
                    label = "constant" if atom.type.shape else str(atom.value)
                    yield f"{makers[atom]} [shape=plaintext, label={_quoted(label)}]"
                yield f"{makers[atom]} -> {target} [label={_quoted(f' {atom.type}')}]"

        yield f"label={_quoted(title)}"
        for i, var in enumerate(graph.inputs):
            makers[var] = f"{prefix}_in{i}"
            yield f"{makers[var]} [shape=ellipse, label={_quoted(self._input_names.get(var, f'input {i}'))}]"
        for i, node in enumerate(graph.nodes):
            name = f"{prefix}_{i}"
            yield f"{name} [label={_quoted(_title(node))}]"
            yield from edges(node.inputs, name)
            makers.update(dict.fromkeys(node.outputs, name))
            for key, body in _bodies(node):
                yield f"subgraph cluster_{name}_{key} {{"
                yield from self._statements(key, body, f"{name}_{key}")
                yield f"}}\n{name}_{key}_out -> {name} [style=dashed]"
        yield f"{prefix}_out [shape=ellipse, label=result]"
        yield from edges(graph.outputs, f"{prefix}_out")

    def _repr_svg_(self) -> str | None:
        source = self.to_dot()
        if source.count("\n") <= _MAX_DRAWN and (dot := shutil.which("dot")):
            return subprocess.run(
                [dot, "-Tsvg"], input=source, capture_output=True, encoding="utf-8", check=True
            ).stdout
        return None


def make_graph(f: Callable[..., Any]) -> Callable[..., StagedProgram]:
    """`make_graph(f)(*args)` stages `f` on its arguments' shapes and dtypes, and returns the program."""

    @wraps(f, "make_graph")
    @public
    def staged(*args: Any, **kwargs: Any) -> StagedProgram:
        leaves, treedef = boundary.flatten_arrays((*args, kwargs), "make_graph: the arguments")

        def flat(*tracers: Array) -> list[Array]:
            *inner, named = tree.unflatten(treedef, tracers)
            return boundary.flatten_arrays(f(*inner, **named), "make_graph: the result")[0]

        graph, consts = stage(flat, types_of(leaves), "make_graph", f, lambda: leaves, capture=True, users=True)
        names = [
            ".".join(map(str, rest if i == len(args) else [f"argument {i}", *rest])) for i, *rest in treedef.paths()
        ]
        return StagedProgram(getattr(f, "__name__", type(f).__name__), graph, ["constant"] * len(consts) + names)

    return staged
