"""Running a loop's or a branch's body once, on a stage, and then undoing all that it did to Python's state."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import CellType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from funcgrad.adaptation.staging import raises, reach
from funcgrad.adaptation.staging.raises import Unreachable
from funcgrad.adaptation.staging.state import UNBOUND, Flattened, Kind, Record, entries, put, root_of, value_of
from funcgrad.adaptation.syntax import OURS
from funcgrad.control.imperative import index_arrays
from funcgrad.core import journal
from funcgrad.core.errors import TracingError
from funcgrad.core.graph import Atom, Graph, Literal, Node, Var
from funcgrad.core.journal import Unstageable
from funcgrad.core.scopes import Setting, running
from funcgrad.core.tracer import ArrayTracer, Untraced, capturing
from funcgrad.core.types import Array
from funcgrad.numpy.arrays import untraced, views
from funcgrad.ops import casts, checks
from funcgrad.ops.reuse import Box
from funcgrad.transforms.staging import Stage

Place: TypeAlias = tuple[int, Any]  # a holder's id, and a key within it

_MAX_DEPTH = 12  # the most times that one statement is staged within itself, by recursion
_MAX_UNWINDING = 64  # the most blocks that are then staged on the way back, before its outermost test is guarded
_RECURSION = "it is in a recursion whose depth depends on traced values"

current: ContextVar["Block | None"] = ContextVar("current", default=None)
# The arrays that `slices` keeps its temporaries in. Every pass over the outermost statement must use the same ones.
temporaries: ContextVar[dict[Any, Any] | None] = ContextVar("temporaries", default=None)


def cells(names: Any) -> dict[str, CellType]:
    """The variables that a function names, by name."""
    if type(names) is dict:
        return names
    return dict(zip(names.__code__.co_freevars, names.__closure__ or (), strict=True))


class Scope(NamedTuple):
    """A statement's variables, each set as a lambda that names them."""

    bound: Any = lambda: ()
    live: Any = lambda: ()  # those that may be read afterwards
    updated: Any = lambda: ()  # those that are only written into, or changed as by `+=`

    def including(self, names: Callable[[], Any]) -> "Scope":
        own = {f"{OURS}{name}": cell for name, cell in cells(names).items()}
        return self._replace(bound=cells(self.bound) | own, live=cells(self.live) | own)

    def adopt_arrays(self) -> None:
        """Let traced data be written into the plain arrays that only these variables hold."""
        for cell in cells(self.bound).values():
            if type(entries(cell).get(None)) is np.ndarray:
                cell.cell_contents = untraced.adopted(Box(cell.cell_contents), holders=1)


class Change(NamedTuple):
    record: Record
    key: Any
    value: Flattened  # its numbers are atoms of the block's graph, unless they are plain

    @property
    def before(self) -> Any:
        return self.record.before.get(self.key, UNBOUND)


class Block:
    """One run of a body. Afterwards `changes` and `writes` say what it would have done."""

    def __init__(self, name: str, scope: Scope, site: Any, body: Callable[..., Any]) -> None:
        """`body` leads to the user's statements, and `site` identifies them."""
        self.stage = Stage(name, lifting=True)
        self.stage.runs_users_code = self.stage.undoes_writes = self.stage.literal_ints = True
        self.journal, self.site = journal.Journal(self.stage, raises.check_operator), site
        self.sites: tuple[Any, ...] = (*getattr(current.get(), "sites", ()), site)
        self.records = {id(cell): Record(cell, name) for name, cell in cells(scope.bound).items()}
        self.watched = {number: x for number, x in reach.records(body).items() if number not in self.records}
        self.dead = self.records.keys() - {*map(id, cells(scope.live).values())}
        self.changes: dict[Place, Change] = {}
        self.unreadable: dict[int, str] = {}  # why a record's new value cannot be a result
        self.writes: dict[int, tuple[Any, Atom | None]] = {}  # by id: a root handle and its value, or None if spoiled
        self.temporaries: int = getattr(current.get(), "temporaries", 0)  # how many are in use
        self.reached = True  # whether control comes out of it

    def record(self, holder: Any, name: str = "") -> Record:
        """Call this before a holder of state changes."""
        if id(holder) not in self.records:
            is_watched = id(holder) in self.watched
            self.records[id(holder)] = self.watched.pop(id(holder)) if is_watched else Record(holder, name)
        return self.records[id(holder)]

    def run(self, body: Callable[[], None], inspect: Callable[[], None] = lambda: None) -> None:
        """`inspect` is called last, before anything is undone."""
        recursions = (journal.rolling.get() or journal.Rolling()).recursions
        for site in recursions.keys() & self.sites:
            recursions[site] += 1
        check_recursion(self)
        if self.sites.count(self.site) > _MAX_DEPTH:
            recursions.setdefault(self.site, 0)
            raise Unstageable(_RECURSION)
        if raises.is_caught(IndexError):
            raise Unstageable("it is within a `try` that may catch an error of indexing")
        if (record := journal.rolling.get()) and record.refusal:
            raise Unstageable(f"with loops and branches compiled, {_reason(record.refusal)}")
        try:
            with self.stage, capturing(self.stage), Setting(journal.journal, self.journal), Setting(current, self):
                try:
                    body()
                except Unreachable:
                    self.reached = False
                else:
                    self._collect()
                    inspect()
                if self.stage.refusals:  # one that some code has caught
                    raise self.stage.refusals[0]
            self.stage.keeper.verify()
        finally:
            self.journal.undo()
            self._record_unannounced()
            self.watched.clear()
            for key in self.records:
                self.records[key].undo()
        self._drop_garbage()
        for number in self.unreadable.keys() & self.records.keys():
            raise Unstageable(self.unreadable[number])

    def _record_unannounced(self) -> None:
        for record in [*filter(reach.has_changed, self.watched.values())]:
            self.record(record.holder)

    def _collect(self) -> None:
        self._record_unannounced()
        refusals = self.stage.refusals
        for number in [number for number in self.records if number not in self.dead]:
            try:
                self._collect_changes(self.records[number])
            except TracingError as error:  # harmless if this is a variable of a function that has returned
                self.unreadable[number], self.stage.refusals = _reason(error), refusals
        for handle, _, version, *_ in list(self.journal.saved.values()):
            if type(handle) is not Untraced and handle.link is None and handle.version != version:
                self.writes[id(handle)] = handle, None if journal.is_spoiled(handle) else self.stage.output(handle)

    def _collect_changes(self, record: Record) -> None:
        if record.is_reordered():
            raise Unstageable("it changes the order of a dict")
        for key, value in record.changes().items():
            flat = Flattened.of(value)
            flat.numbers = [self.atom(x) for x in flat.numbers]
            flat.containers = [*map(self.record, flat.containers)]
            self.changes[id(record.holder), key] = Change(record, key, flat)

    def atom(self, x: Any) -> Any:
        """A number as a result of the graph. Python's own stay as they are."""
        return x if type(x) in (bool, int, float) else self.stage.output(value_of(x))

    def _drop_garbage(self) -> None:
        while garbage := {number for number, record in self.records.items() if record.is_garbage()}:
            for number in garbage:
                record = self.records.pop(number)
                record.holder, record.before = None, {}
            self.changes = {place: change for place, change in self.changes.items() if place[0] not in garbage}

    def after_writes(self, x: Any) -> Any:
        """An array from outside the block as an atom, if the block has written it."""
        if id(root := root_of(x)) not in self.writes:
            return x
        if (atom := self.writes[id(root)][1]) is None or (type(x) is Untraced and x is not root):
            raise Unstageable("one branch rebinds a variable whose array the other writes under another name")
        for link in (view.link for view in views.chain(x)):
            (atom,) = self.stage.record_node(link.primitive, [atom, *map(self.stage.atom, link.arrays)], link.params)
        return atom

    def result(self, x: Any, kind: Kind) -> Atom:
        """An atom from `atom`, or a value from outside the block, as a result of this kind."""
        atom = x if isinstance(x, Var | Literal) else self.stage.output(value_of(x))
        if atom.type.dtype == kind.of.dtype:
            return atom
        return self.stage.record_node(casts.astype, [atom], {"dtype": kind.of.dtype})[0]

    def graph(self, outputs: Sequence[Atom], inputs: Sequence[Var] = ()) -> tuple[Graph, list[Array]]:
        """The graph, and the values that it closes over, which are its first inputs."""
        nodes = [node for each in self.stage.nodes for node in (*_index_checks(each), each)]
        read = {
            *outputs,
            *(atom for node in Graph([*self.stage.closure, *inputs], nodes, outputs).nodes for atom in node.inputs),
        }
        closure = {var: casts.strong(x) for var, x in self.stage.closure.items() if var in read}
        return Graph([*closure, *inputs], nodes, outputs), list(closure.values())


def check_recursion(block: Block | None) -> None:
    """Give up a recursion that would repeat much code at each of its levels."""
    record = journal.rolling.get()
    if block and record and any(record.recursions.get(site, 0) > _MAX_UNWINDING for site in block.sites):
        raise Unstageable(_RECURSION)


def _index_checks(node: Node) -> Iterator[Node]:
    """Python raises for a bad index even if the entry is not used."""
    for i, size in zip(index_arrays(node), node.inputs[0].type.shape if node.inputs else (), strict=False):
        if not isinstance(i, Literal):
            yield Node(checks.check_index, (i,), {"size": size}, (), node.source)


def assign(record: Record, key: Any, value: Any) -> None:
    """Give a place its value after a staged statement."""
    if block := current.get():
        block.record(record.holder, record.name)
    put(record.holder, key, value)


def overwrite(root: Any, value: Array | None) -> None:
    """Give a root handle its value after a staged statement, or spoil it. Its rivals have been seen to."""
    journal.check_unsealed(root)
    if value is None:
        return journal.spoil(root)
    journal.save(root)
    if type(root) is Untraced and (obstacle := untraced.obstacle(root)):
        raise Unstageable(f"it writes into an array that cannot hold traced data, because {obstacle}")
    journal.set_class(root, ArrayTracer)
    root.rebind(views.as_array(value))
    root.version += 1
    return None


def note_merged(*values: Any) -> None:
    """These containers may be one another from now on, so a change to one cannot be followed."""
    if record := journal.rolling.get():
        record.merged.update((id(x), x) for x in values if x is not None)


def attempt(stage: Callable[[], Any]) -> tuple[Any, str | None]:
    """What `stage()` returns, or else why the statement cannot be staged."""
    trace = running.get()[-1]
    refusals, record = trace.refusals, journal.rolling.get() or journal.Rolling()
    merged = dict(record.merged)
    try:
        with Setting(temporaries, temporaries.get() if current.get() else {}):
            return stage(), None
    except Exception as error:
        if isinstance(error, MemoryError | Warning):
            raise
        trace.refusals, record.merged = refusals, merged
        return None, _reason(error)


def _reason(error: Exception) -> str:
    if isinstance(error, Unstageable):
        return error.args[0]
    if not isinstance(error, TracingError):
        return f"tracing raised {error!r}"
    return f"{f'on line {error.source.line}, ' if error.source else ''}{error.args[0].partition('. ')[0]}"
