"""`Reads`: the places that some code reads or writes, found by following the names in it from object to object."""

import collections
import contextvars
import functools
import gc
import io
import itertools
import math
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from funcgrad.core import placement
from funcgrad.core.constants import COPY_LIMIT, is_read_only
from funcgrad.core.origins import origin, origin_of_name
from funcgrad.core.tracer import TRACER_TYPES
from funcgrad.core.types import shape_and_dtype
from funcgrad.watching import bytecode, numba_objects, objects
from funcgrad.watching.bytecode import CELL, READ, UPDATE, WHOLE, WHOLE_NAMESPACE, Item, Line, Path, Use
from funcgrad.watching.generators import Generators, is_generator
from funcgrad.watching.members import Fixed, MemberIndex, Members
from funcgrad.watching.places import ABSENT, ATOMS, OBJECT, OBJECTS, SUMMARY, THIS_RUN, Ledger, Watch, contents, watches

_APPENDS = {"append", "appendleft", "extend", "add"}
_SIZES = {"shape", "ndim", "size", "dtype", "__len__"}
_SAMPLE = 8  # entries that are looked at in a container that is too large
_definition = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")

CodeKey: TypeAlias = tuple[str, int, str]


def _code_key(code: CodeType) -> CodeKey:
    """It is the same for the code that `adapt` makes of it."""
    return code.co_filename, code.co_firstlineno, code.co_name


class Reads:
    """It is told which lines run, each before it does, so every place is seen before that line can change it.

    An object's attributes are looked at only if such a line names them, and a function's variables only if it runs.
    With `guessing`, no lines are needed: all of the user's code that can be reached counts as running.
    Past `limit` objects, only the first entries of a container are looked at.
    """

    def __init__(self, roots: Iterable[Any], guessing: bool, limit: float = math.inf) -> None:
        self.guessing, self.limit = guessing, limit
        self.objects: dict[int, Any] = {}
        self.places = Ledger()
        self.generators = Generators()
        self.codes: dict[CodeKey, CodeType] = {}  # that ran
        self.lines: set[Line] = set()
        self.globals_read: dict[tuple[int, str], dict[str, Any]] = {}
        self.writes = False  # some line may change an object in place
        self.hidden_state = False  # an iterator, the clock or a library's compiled function is used
        self.iterators = False  # one that was there before the run is used
        self.unwatchable = False  # some state is out of sight, so no result holds for a later call
        self.large_arrays = False
        self.truncated = False  # the limit was met
        self.makes_generators = False  # with a seed or without, which only running it tells
        self.libraries: set[Hashable] = set()  # what a guess has reached of them, and did not go into
        self._waiting: dict[CodeKey, list[FunctionType]] = collections.defaultdict(list)
        self._caches: list[tuple[Any, dict[int, Any], int]] = []
        self._adopted: set[Watch] = set()
        self._matches: list[tuple[Members, str, Use]] = []
        self._index = MemberIndex(self._matches.append)
        self._pending: list[tuple[Any, Use]] = [(root, WHOLE) for root in roots]
        _all_reads.add(self)
        self._drain()

    def enter(self, code: CodeType) -> None:
        """Some code is called."""
        if (key := _code_key(code)) not in self.codes:
            self.codes[key] = code
            for f in self._waiting.pop(key, ()):
                self._activate(f)
            self._drain()

    def run(self, line: Line, namespace: dict[str, Any] | None) -> None:
        """A line is about to run with these globals, which are None if they do not matter."""
        self._run(line, namespace)
        self._drain()
        if line.reflects:  # on an object that may be a few names away from any variable
            uses = line.globals | line.members
            self.reflect([p.before for p in self.places.values() if p.kind == OBJECT and not uses.isdisjoint(p.uses)])

    def reflect(self, values: Iterable[Any]) -> None:
        """Code is about to read attributes of some of these values, under names that it computes."""
        for x in values:
            if type(x) is str:
                self._index.add_uses([WHOLE._replace(name=x)])
            elif x in self._index:
                self._index.expose(x)
        self._drain()

    def start_guessing(self) -> None:
        """The rest of the run cannot be observed."""
        if not self.guessing:
            self.guessing = True
            self._index.expose_all()
            for f in [x for x in self.objects.values() if type(x) is FunctionType]:
                self._function(f)
            self._drain()

    def adopt(self, watch: Watch) -> None:
        """Add what an earlier trace read, when that trace stands in for running its function."""
        if watch not in self._adopted:
            self._adopted.add(watch)
            for key, place in watch.places.items():
                self.places.note(key, place.read, place.kind, WHOLE)

    def is_exact(self) -> bool:
        """Whether a guess has found all that the code can do."""
        return not (self.libraries or self.makes_generators or self.truncated or self.hidden_state)

    def course(self) -> int:
        """A hash of the code that was reached, and of the switches that may steer it."""
        values = (place.before for place in self.places.values() if place.kind == OBJECT)
        switches = (x for x in values if x is None or type(x) in (bool, str))
        return hash((frozenset(self.codes), frozenset(self.libraries), *switches))

    def finish(self) -> None:
        """Add places for the attributes that were missing, whether or not the code has made them since."""
        for members, name, use in self._index.made():
            self.places.entry(members, name, use).before = ABSENT
        for members, names in self._index.missing():
            self.places.note((id(members), names), functools.partial(objects.lacks, members, names), OBJECT, WHOLE)
        for cache in self._caches:
            objects.forget_unused(*cache)
        for members in self._index.exposed():
            self.places.note((id(members), "count"), functools.partial(objects.count, members), SUMMARY, WHOLE)

    def _run(self, line: Line, namespace: dict[str, Any] | None) -> None:
        self.lines.add(line)
        if line.writes:
            self.writes = True
            self.places.catch_up()
        if line.reflects and (self.guessing or line.reflects_on_results):
            self._index.expose_all()
        self._index.add_uses(line.members)
        if namespace is None:
            return
        for use in line.globals:
            self._global(namespace, use.name, use.path, use)
            if use.name in ("eval", "exec"):  # only running it tells what the text reads
                self.libraries.add(use.name)
            if (use.name == "globals" or use.path[:1] == ("modules",)) and namespace not in self._index:
                self._index.add(namespace, namespace, users=not origin(namespace).package)
                if not any(member.name in namespace for member in line.members):  # the key is computed
                    self._index.expose(namespace)
        for name in line.imports:
            for module in {name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}".rstrip(".")}:
                self._pending.append((self.places.entry(sys.modules, module, WHOLE).before, WHOLE))

    def _global(self, namespace: dict[str, Any], name: str, path: Path, use: Use) -> None:
        if objects.is_observed(origin(namespace)):
            self.places.entry(namespace, name, use, READ if path else use.mode)
            self.globals_read[id(namespace), name] = namespace
        self._follow(namespace.get(name), path, use)

    def _member(self, members: Members, name: str, use: Use) -> None:
        mode = READ if use.path else use.mode
        if type(members) is Fixed:
            identity, read = members[name]
            self._follow(self.places.note((id(identity), name), read, OBJECT, use, mode).read(), use.path, use)
        elif type(members) is dict and "__spec__" in members:
            self._global(members, name, use.path, use)
        else:
            self._follow(self.places.entry(members, name, use, mode).read(), use.path, use)

    def _follow(self, x: Any, path: Path, use: Use) -> None:
        """Take the steps that lead to one part of `x`, and read the whole of what they end at."""
        kind, step, places = type(x), path[0] if path else None, self.places
        if kind in ATOMS:
            return
        mode = READ if path[1:] else use.mode
        if type(step) is Item and kind in objects.DICTS:
            self._follow(places.entry(x, step.key, use, mode).read(), path[1:], use)
        elif type(step) is Item and kind in (list, tuple) and type(step.key) is int:
            read = functools.partial(x.__getitem__, slice(step.key, step.key + 1 or None))
            if kind is list and places.note((id(x), step), read, OBJECTS, use, mode).mode & READ:
                places.read_whole(x)
            for item in read():
                self._follow(item, path[1:], use)
        elif type(step) is str and issubclass(kind, ModuleType) and step in vars(x):
            self._global(vars(x), step, path[1:], use)
        elif kind in objects.CONTAINERS and step == "__len__":
            places.note((id(x), "length"), x.__len__, SUMMARY, use)
        elif kind in objects.CONTAINERS and (step in _APPENDS or not use.mode & READ):
            places.note((id(x), "length"), x.__len__, SUMMARY, use, UPDATE)
        elif kind is np.ndarray and step in _SIZES:
            places.note((id(x), "shape"), functools.partial(shape_and_dtype, x), SUMMARY, use, READ)
        elif step in ("read", "readline") and issubclass(kind, io.IOBase):
            self.hidden_state = True
        elif kind is np.ndarray or use.mode & READ:
            self._pending.append((x, use))
        else:  # what is written into or updated runs code of its own
            self._pending.append((x, use._replace(mode=use.mode | READ)))

    def _drain(self) -> None:
        while self._pending or self._matches:
            if self._matches:
                self._member(*self._matches.pop())
                continue
            x, use = self._pending.pop()
            kind = type(x)
            if kind in ATOMS or x is ABSENT:
                continue
            if len(self.objects) > 4 * self.limit:
                self.truncated = True
            elif id(x) not in self.objects or (kind is np.ndarray and not x.dtype.hasobject):
                self.objects[id(x)] = x
                self._look_into(x, use)
            elif (id(x), "items") in self.places:
                self.places.note((id(x), "items"), list, OBJECTS, use)

    def _visit(self, items: Iterable[Any], use: Use = WHOLE) -> None:
        self._pending += [(item, use) for item in items if type(item) not in ATOMS]

    def _hold(self, x: Any, read: Callable[[], Any], use: Use, part: str = "items") -> None:
        self.places.read_whole(x)
        self._visit(self.places.note((id(x), part), read, OBJECTS, use).before, use)

    def _look_into(self, x: Any, use: Use) -> None:
        kind = type(x)
        if kind in TRACER_TYPES or x is sys.modules:
            return
        if kind is FunctionType:
            self._function(x)
        elif kind is np.ndarray:
            self._array(x, use)
        elif (kind is tuple or kind in objects.CONTAINERS) and len(x) > max(self.limit - len(self.objects), _SAMPLE):
            self.truncated = True
            self._visit(itertools.islice(x.values() if kind in objects.DICTS else x, _SAMPLE), use)
        elif kind in objects.CONTAINERS:
            self._container(x, use)
        elif kind in objects.IMMUTABLE:
            self._visit(gc.get_referents(x), use)
        elif issubclass(kind, ModuleType):
            if (package := origin(vars(x)).package) not in objects.SILENT_PACKAGES:
                self._index.add(x, vars(x), users=not package)
        elif issubclass(kind, type):
            self._unfollowed(x)
            self._class(x, instantiated=False)
        elif kind is BuiltinFunctionType:
            self._unfollowed(x)
            self._visit([] if issubclass(type(x.__self__), ModuleType) else [x.__self__], use)
        elif kind is np.ufunc:  # one from `np.frompyfunc` holds its function
            self._visit([part for part in gc.get_referents(x) if callable(part)] if x.ntypes == 1 else [], use)
        elif hasattr(kind, "__funcgrad_reaches__"):
            self._visit(x.__funcgrad_reaches__(), use)
        elif kind in weakref.ProxyTypes or issubclass(kind, weakref.ref):
            self._visit([objects.referent(x)], use)
        elif kind is contextvars.ContextVar:
            self._hold(x, lambda: [x.get(ABSENT)], use)
        elif kind is objects.CACHE:
            self._cache(x, use)
        elif is_generator(x):
            self.generators.add(x)
        elif "numba" in sys.modules and numba_objects.has_hidden_state(x):
            self.unwatchable = True
            self._visit([numba_objects.source_of(x)], use)
        elif source := numba_objects.source_of(x):  # all else in it is the compiler's bookkeeping
            self._visit([source], use)
        elif not (layout := objects.layout(kind)).stateless:
            self._instance(x, layout, use)

    def _container(self, x: Any, use: Use) -> None:
        self._hold(x, functools.partial(gc.get_referents, x), use)
        # The collector is not told of keys that are strings, nor of their order.
        if issubclass(type(x), dict) and dict.__len__(x):
            self._hold(x, functools.partial(list if type(x) is dict else objects.keys, x), use, "keys")

    def _array(self, x: np.ndarray, use: Use) -> None:
        plain = np.asarray(x)
        if plain.dtype == object and plain.nbytes > COPY_LIMIT:
            self.places.read_whole(x)
            read = functools.partial(objects.addresses, x, plain.copy())
            self.places.note((id(x), "addresses"), read, SUMMARY, use)
            self._visit(plain.flat, use)
        elif plain.dtype.hasobject:
            self._hold(x, functools.partial(objects.entries, plain), use)
        elif is_read_only(x):
            self.places.note((id(x), "read-only"), functools.partial(is_read_only, x), OBJECT, use)
        else:
            self.large_arrays |= plain.nbytes > COPY_LIMIT
            later = plain.nbytes > COPY_LIMIT and not self.writes
            self.places.note((id(x), "contents"), functools.partial(contents, x), SUMMARY, use, later=later)

    def _cache(self, cache: Any, use: Use) -> None:
        """New entries matter to the run that adds them. Afterwards, only the loss of one that it used does."""
        entries = {id(entry): entry for entry in objects.cache_entries(cache)}
        self.places.note((id(cache), THIS_RUN), lambda: cache.cache_info().currsize, SUMMARY, use)
        kept = id(entries), "kept"  # an inner trace that is adopted may have used other entries
        self.places.note(kept, functools.partial(objects.still_holds, cache, entries), OBJECT, use)
        self._caches.append((cache, entries, objects.cache_calls(cache)))
        self._visit([tuple(entries.values())], use)

    def _unfollowed(self, x: Any) -> None:
        """Note what a function or a class may do, where its lines are not seen."""
        package = (where := origin_of_name(x.__module__)).package
        self.hidden_state |= objects.is_source_of_change(x, package)
        if type(x) is BuiltinFunctionType and package not in ("scipy", "") and objects.is_observed(where):
            self.libraries.add(x.__qualname__)
            self.hidden_state |= not self.guessing
        if x is os.getenv:
            self._visit([os.environ])
        if x is getattr or x is vars or (self.guessing and package in objects.REFLECTING_PACKAGES):
            self._index.expose_all()
        if package == "random" or str(x.__module__).startswith("numpy.random"):
            self.makes_generators = True

    def _library_code(self, what: Hashable) -> None:
        """A guess does not go into a library, which may read any attribute of what it is given."""
        self.libraries.add(what)
        if self.limit == math.inf:  # with a limit, the caller observes the run instead
            self._index.expose_all()

    def _function(self, f: FunctionType) -> None:
        where, code = origin(f.__globals__), f.__code__
        if not objects.is_observed(where) or (self.guessing and where.package):
            self._unfollowed(f)
            if where.package not in objects.SILENT_PACKAGES:
                self._visit([*map(objects.cell_value, f.__closure__ or ()), f.__defaults__])
            if objects.is_observed(where):
                self._library_code(_code_key(code))
            return
        # One that names itself may keep its state in attributes that it does not have yet.
        names_itself = not where.package and code.co_name in code.co_names + code.co_freevars
        if (f.__dict__ or names_itself) and f not in self._index:
            self._index.add(f, f.__dict__, users=names_itself)
        if self.guessing:
            self.codes.update((_code_key(inner), inner) for inner in bytecode.nested(code))
            self._run(bytecode.whole(code), f.__globals__)
        if _code_key(code) in self.codes:
            self._activate(f)
        else:
            self._waiting[_code_key(code)].append(f)

    def _activate(self, f: FunctionType) -> None:
        self.places.note((id(f), "definition"), functools.partial(_definition, f), OBJECTS, WHOLE)
        self._visit((f.__defaults__, f.__kwdefaults__))
        if cells := f.__closure__:
            pairs = zip(f.__code__.co_freevars, cells, strict=True)
            readers = {CELL + name: (cell, functools.partial(objects.cell_value, cell)) for name, cell in pairs}
            self._index.add(cells, Fixed(readers), users=False, like=f.__code__)

    def _class(self, cls: type, instantiated: bool) -> None:
        """A library's class that is only named, as in `isinstance`, costs next to nothing."""
        for base in objects.layout(cls).followed(cls):
            users, members = not objects.class_origin(base).package, vars(base)
            if base not in self._index:
                self._index.add(base, members, users)
            if (users or instantiated) and id(base.__mro__) not in self.objects:
                self.objects[id(base.__mro__)] = base.__mro__  # as a mark that its special methods are done
                for name in objects.special_methods(base):  # Python calls these with no line naming them
                    self._visit([self.places.entry(members, name, WHOLE).before if users else members[name]])
        self._visit([type(cls)])

    def _instance(self, x: Any, layout: objects.Layout, use: Use) -> None:
        kind, attributes = type(x), objects.attribute_dict(x)
        if placement.is_external(x):  # hashing it would need a copy in NumPy's memory, so it always counts as changed
            self.places.note((id(x), "external"), object, OBJECT, use)
            return
        if issubclass(kind, Iterator):
            self.hidden_state = self.iterators = True
        if kind in (operator.attrgetter, operator.methodcaller):
            self._index.expose_all()
        if layout.library and self.guessing:
            self._library_code((kind.__qualname__, *(v for v in (attributes or {}).values() if type(v) is bool)))
        if layout.named:
            self._class(kind, instantiated=True)
            self.places.note((id(x), "class"), functools.partial(type, x), OBJECT, WHOLE)
            if issubclass(kind, threading.local):
                self._index.add(x, objects.ThreadAttributes(x), users=True, like=kind)
            elif attributes is not None:
                self.places.note((id(x), "attributes"), functools.partial(objects.attribute_dict, x), OBJECT, WHOLE)
                self._index.add(x, attributes, users=True, like=kind)
            if objects.is_namespace(kind):
                self._index.add(x, Fixed({WHOLE_NAMESPACE: (x, functools.partial(vars, x))}), users=False, like=kind)
            if slots := layout.slots(x):
                self._index.add(x, Fixed({name: (x, read) for name, read in slots.items()}), users=True, like=kind)
        if layout.opaque and objects.is_from_pandas(kind):
            self._hold(x, functools.partial(objects.pandas_parts, x), use)
        elif layout.opaque or (self.guessing and layout.record):
            self._visit([attributes], use)
            self._opaque(x, use)

    def _opaque(self, x: Any, use: Use) -> None:
        kind = type(x)
        if issubclass(kind, np.ndarray):
            self._array(x, use)
        elif issubclass(kind, Iterator):  # it is never the same twice, but a generator in it may be drawn from
            self._visit(gc.get_referents(x), use)
        else:
            self._container(x, use)
            if objects.memory_of(x) is not None:
                read = functools.partial(objects.memory_contents, x)
                self.places.note((id(x), "contents"), read, SUMMARY, use, later=not self.writes)


_all_reads: weakref.WeakSet[Reads] = weakref.WeakSet()


def watching_references(x: np.ndarray) -> int:
    """How many of the references to an array are only there to watch it."""
    places = [place for owner in (*_all_reads, *watches) for place in owner.places.values()]  # type: ignore[attr-defined]
    holders = [
        *(reads.objects for reads in _all_reads),
        *(kept for watch in watches for kept in watch.lists()),
        *(place.before if place.kind == OBJECTS else place for place in places),
        *(place.read.args for place in places if type(place.read) is functools.partial),
    ]
    return sum(part is x for part in gc.get_referents(*{id(holder): holder for holder in holders}.values()))


def reachable(*roots: Any) -> Reads:
    """All that the user's code among `roots` may read, without running it."""
    return Reads(roots, guessing=True)
