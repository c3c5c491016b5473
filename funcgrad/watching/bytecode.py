"""What each line of a function does with globals, closure cells and attributes, found from its bytecode.

The analysis is conservative: a pattern that is not recognised counts as reading the whole value. So a new Python
version can make it less precise, but not unsound.
"""

import collections
import dis
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

# What a use does with the value at the end of its path. An update, as in `n += 1`, reads it only to write it.
READ, WRITE, UPDATE = 1, 2, 4
# A read whose value may affect control flow or the result, unlike the reads in `print(n)` or `n = n + 1`.
DECIDE = 8

WHOLE_NAMESPACE = "<namespace>"  # a member that stands for all of a `SimpleNamespace`, as `==` and `repr` read it
CELL = "<cell> "  # in front of a closure variable's name, to keep it apart from attributes
UNSEEN_COLUMN = 99_999  # marks the calls that `adapt` adds within a path, which mean nothing here

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_STORES = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("GLOBAL", "ATTR", "DEREF")}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_PADDING = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}

# Functions, methods and keywords that change their argument.
_WRITERS = {
    *("out", "at", "fill", "sort", "partition", "put", "putmask", "place", "copyto", "fill_diagonal", "shuffle"),
    *("put_along_axis", "append", "appendleft", "extend", "add", "insert", "remove", "pop", "popleft", "popitem"),
    *("update", "setdefault", "clear", "rotate", "reverse", "setattr", "setitem", "heappush", "heappop", "inplace"),
    *("iadd", "isub", "imul", "imatmul", "itruediv", "ifloordiv", "imod", "ipow"),
}
_OUTPUTS = {"print", "pprint", "debug", "info", "warning", "warn", "error", "set_description", "set_postfix"}
_ALL_FIELDS = "vars", "__dict__"
_REFLECTION = {*_ALL_FIELDS, "dir", "globals", "modules", "__getattribute__", "attrgetter", "methodcaller"}


class Item(NamedTuple):
    """The step `[key]` or `.get(key)` of a path. Any other step is an attribute's name."""

    key: int | str


Path: TypeAlias = tuple[str | Item, ...]


class Use(NamedTuple):
    """A name with the constant steps that follow it, as in `data[0]["y"]` or `np.random.normal`."""

    name: str
    path: Path
    mode: int

    def overlaps(self, other: "Use") -> bool:
        """Whether the two may alias. Different integer keys may, since one of them can be negative."""
        pairs = zip(self.path, other.path, strict=False)
        return self.name == other.name and not any(
            type(a) is type(b) is Item and type(a.key) is str and a != b for a, b in pairs
        )


WHOLE = Use("", (), READ | DECIDE)  # a read of a whole object that no name leads to, such as a default value


class Line(NamedTuple):
    """What one line does, or several together."""

    globals: frozenset[Use]
    members: frozenset[Use]  # attributes and cells
    imports: frozenset[str]
    writes: bool  # it may change an object in place
    reflects: bool  # it reads attributes whose names it computes
    reflects_on_results: bool  # it does so on the result of a call or an index, which no name leads to


def _is_call(op: dis.Instruction) -> bool:
    return op.opname == "CALL"


def _key_of_call(ops: Sequence[dis.Instruction], i: int) -> int:
    """The number of instructions from `i` that finish a call as `key)` or `key, default)`, for a constant key, or 0."""
    if ops[i].opname not in _CONSTANTS or type(ops[i].argval) not in (int, str):
        return 0
    simple_default = ops[i + 1].opname.startswith("LOAD_") and type(ops[i + 1].argval) is not tuple
    return 2 if _is_call(ops[i + 1]) else 3 if simple_default and _is_call(ops[i + 2]) else 0


def _path(ops: Sequence[dis.Instruction], start: int) -> tuple[Path, int]:
    """The steps that follow the load at `start`, and what is done with the value that they lead to."""
    steps: list[str | Item] = []
    i = start + 1
    while True:
        op, after = ops[i], ops[i + 1]
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            called = op.argval == "get" and _key_of_call(ops, i + 1)
            steps.append(Item(after.argval) if called else op.argval)
            i += 1 + called
        elif op.opname in _CONSTANTS and type(op.argval) in (int, str):
            if after.opname in _ITEM_STORES or after.opname == ops[i + 2].opname == "COPY":
                return (*steps, Item(op.argval)), UPDATE if after.opname == "COPY" else WRITE
            if after.opname != "BINARY_SUBSCR" and after.argrepr != "[]":
                break
            steps.append(Item(op.argval))
            i += 2
        else:
            break
    head = start
    while ops[head].opname == "LOAD_ATTR":
        head -= 1
    if _is_call(op) and op.arg == 1 and ops[head - 1].opname == "LOAD_GLOBAL" and ops[head - 1].argval == "len":
        steps.append("__len__")
    return tuple(steps), READ


def _constant_getattr(ops: Sequence[dis.Instruction], i: int) -> bool:
    """Whether the instructions after a load of `getattr` are `x.y.z, "name")`."""
    i += _is_call(ops[i + 1])  # skip the call of the hook that `adapt` wraps around `getattr`
    if not ops[i + 1].opname.startswith("LOAD_"):
        return False
    i += 2
    while ops[i].opname == "LOAD_ATTR":
        i += 1
    return _key_of_call(ops, i) > 0


def _owner_is_result(ops: Sequence[dis.Instruction], i: int, own: Sequence[dis.Instruction]) -> bool:
    """Whether `getattr`, `vars` or `.__dict__` at `i` is applied to anything but a dotted name like `x.y.z`."""
    if ops[i].opname == "LOAD_ATTR":
        while ops[i].opname == "LOAD_ATTR":
            i -= 1
        return not ops[i].opname.startswith("LOAD_")
    first = ops[i + 1 + _is_call(ops[i + 1])]  # past the hook that `adapt` puts around it
    from_there = (op for op in own if (op.positions or ())[::2] == (first.positions or ())[::2])
    return not all(op.opname.startswith("LOAD_") for op in from_there)


def _name(op: dis.Instruction) -> str:
    return CELL + op.argval if op.opname.endswith("DEREF") else op.argval


def _guards_output(ops: Sequence[dis.Instruction], i: int) -> bool:
    """Whether the instruction at `i` is an `if` with no `else`, whose block only prints or logs."""
    if not ops[i].opname.startswith("POP_JUMP") or ops[i].argval < ops[i].offset:
        return False
    block = [*itertools.takewhile(lambda op: op.offset < ops[i].argval, ops[i + 1 :])]
    for n in 1, 2:  # at the end of a function, each path has its own copy of `return None`
        own, other = ([(op.opname, op.argval) for op in part] for part in (block[-n:], ops[i + 1 + len(block) :][:n]))
        if own == other and own[-1][0].startswith("RETURN_") and own[0][0].endswith("_CONST"):
            del block[-n:]
    shows = False
    for op in block:
        if op.opname.startswith(("STORE_", "DELETE_", "RETURN_", "RAISE_", "YIELD_")) or "JUMP" in op.opname:
            return False
        if op.opname == "POP_TOP" and not shows:
            return False
        named = op.opname in _LOADS | _ATTRIBUTE_LOADS and op.argval in _OUTPUTS
        shows = named or (shows and op.opname != "POP_TOP")
    return bool(block) and block[-1].opname == "POP_TOP"


def _line(ops: Sequence[dis.Instruction], indices: Sequence[int]) -> Line:
    own = [ops[i] for i in indices]
    # An augmented assignment loads and stores at one place in the source.
    stores = {op.positions for op in own if op.opname in _STORES and op.positions and op.positions.end_col_offset}
    found: list[tuple[bool, Use]] = []
    for i, op in zip(indices, own, strict=True):
        if op.opname in _STORES:
            found.append((op.opname.endswith("GLOBAL"), Use(_name(op), (), WRITE)))
        elif op.opname in _LOADS | _ATTRIBUTE_LOADS | _CELL_LOADS:
            path, mode = ((), UPDATE) if op.positions in stores else _path(ops, i)
            found.append((op.opname in _LOADS, Use(_name(op), path, mode)))
    written = {use[:2] for _, use in found if use.mode == WRITE}
    statement = [op.opname for op in own if op.opname not in ("JUMP_BACKWARD", "JUMP_FORWARD")]
    discarded = "POP_TOP" in statement[-3:] and not any("JUMP" in name or "YIELD" in name for name in statement)
    if not any(name.startswith("STORE_") for name in statement):
        last = max((op.offset for op in own if not op.opname.startswith(("LOAD_CONST", "RETURN_"))), default=0)
        discarded |= any(_guards_output(ops, i) and ops[i].argval > last for i in indices)

    def classed(use: Use) -> Use:
        extra = 0 if use.mode != READ else UPDATE if use[:2] in written else 0 if discarded else DECIDE
        return use._replace(mode=use.mode | extra)

    names = {use.name for _, use in found}
    constants = [op.argval for op in own if op.opname in ("LOAD_CONST", "KW_NAMES")]
    strings = [x for constant in constants for x in (constant if type(constant) is tuple else [constant])]
    strings = [x for x in strings if type(x) is str]
    getattrs = [i for i in indices if ops[i].opname in _LOADS and ops[i].argval in ("getattr", "hasattr")]
    reflects = bool(names & _REFLECTION) or any(op.opname == "MATCH_CLASS" for op in own)
    if "CONTAINS_OP" in statement:  # as in `"seed" in args`, for an `argparse.Namespace`
        found += [(False, Use(x, (), READ)) for x in strings if x.isidentifier()]
    compares = any(ops[i].opname == "COMPARE_OP" and ops[i - 1].opname not in _CONSTANTS for i in indices)
    if (compares and any(op.argval in ("==", "!=") for op in own)) or not names.isdisjoint(("str", "repr")):
        found.append((False, Use(WHOLE_NAMESPACE, (), READ)))
    if getattrs or reflects or "format" in names:
        found += [(False, Use(word, (), READ)) for x in strings for word in re.findall(r"\w+", x)]
    computed = [i for i in getattrs if not _constant_getattr(ops, i)]
    computed += [i for i in indices if ops[i].opname in (*_LOADS, "LOAD_ATTR") and ops[i].argval in _ALL_FIELDS]
    in_place = any(
        op.opname in (*_ITEM_STORES, "STORE_SLICE") or (op.opname == "BINARY_OP" and "=" in op.argrepr) for op in own
    )
    return Line(
        frozenset(classed(use) for is_global, use in found if is_global),
        frozenset(classed(use) for is_global, use in found if not is_global),
        frozenset([*(op.argval for op in own if op.opname == "IMPORT_NAME"), *strings * ("import_module" in names)]),
        in_place or bool(written) or not _WRITERS.isdisjoint([*names, *strings]),
        reflects or bool(computed),
        any(_owner_is_result(ops, i, own) for i in computed),
    )


@functools.lru_cache(maxsize=4096)
def lines(code: CodeType) -> Mapping[int, Line]:
    """What each line of `code` does, by line number. Nested functions are not included."""
    ops: list[Any] = [op for op in dis.get_instructions(code) if op.opname not in _PADDING]
    ops = [op for op in ops if op.positions.col_offset != UNSEEN_COLUMN]
    # Python 3.11 does not resolve the keywords of a call.
    ops = [op._replace(argval=code.co_consts[op.arg]) if op.opname == "KW_NAMES" else op for op in ops]
    # Python 3.15 loads None with an instruction of another name.
    none = "LOAD_COMMON_CONSTANT", "None"
    ops = [op._replace(opname="LOAD_CONST", argval=None) if (op.opname, op.argrepr) == none else op for op in ops]
    indices, number = collections.defaultdict(list), code.co_firstlineno
    for i, op in enumerate(ops):
        number = op.positions.lineno or number
        indices[number].append(i)
    ops += ops[-1:] * 3  # padding for lookahead, which starts no pattern since code never ends in a load
    return {number: _line(ops, own) for number, own in indices.items()}


@functools.lru_cache(maxsize=256)
def only_shows(code: CodeType, offset: int) -> bool:
    """Whether the value made at `offset` goes into `print`, a `raise`, or a call whose result is dropped.

    On its way it may pass through a variable that is used for nothing else.
    """
    ops = list(dis.get_instructions(code))
    if "print" in (names := _names_on_line(code, ops, offset)):
        return True
    end = _consumer(ops, offset)
    if not (variable := _stored(end)):
        return end.opname == "RAISE_VARARGS" or (end.opname == "POP_TOP" and "get" not in names)
    loads = (op for op in ops if variable in _loaded(op))
    return all(
        (after := _consumer(ops, load.offset + 2)).opname == "RAISE_VARARGS"
        or _stored(after) == variable
        or (after.opname == "POP_TOP" and not _OUTPUTS.isdisjoint(_names_on_line(code, ops, after.offset)))
        for load in loads
    )


def _stored(op: dis.Instruction) -> str | None:
    """The local variable that takes the top of the stack. Python 3.13 joins two loads or stores in one instruction."""
    return op.argrepr.split(", ")[0] if op.opname in ("STORE_FAST", "STORE_FAST_LOAD_FAST") else None


def _loaded(op: dis.Instruction) -> list[str]:
    return op.argrepr.split(", ")[op.opname.startswith("STORE_") :] if "LOAD_FAST" in op.opname else []


@functools.lru_cache(maxsize=256)
def seeds_legacy_generator(code: CodeType, offset: int) -> bool:
    """Whether the call at `offset` is `RandomState(seed)`."""
    ops = list(dis.get_instructions(code))
    call = [op for op in ops if op.offset <= offset][-1]
    return "CALL" in call.opname and bool(call.arg) and "RandomState" in _names_on_line(code, ops, call.offset)


def _names_on_line(code: CodeType, ops: Sequence[Any], offset: int) -> set[str]:
    line = lines(code).get(next(op for op in ops if op.offset + 2 > offset).positions.lineno)
    return {use.name for use in line.globals | line.members} if line else set()


def _consumer(ops: Sequence[dis.Instruction], offset: int) -> dis.Instruction:
    """The instruction that ends the expression at `offset`."""
    ends = "POP_", "RAISE_", "STORE_", "RETURN_", "YIELD_"
    return next((op for op in ops if op.offset + 2 > offset and op.opname.startswith(ends)), ops[-1])


def _merged(parts: Iterable[Line]) -> Line:
    *sets, writes, reflects, on_results = zip(*parts, strict=True)
    global_uses, members, imports = (frozenset().union(*column) for column in sets)
    return Line(global_uses, members, imports, any(writes), any(reflects), any(on_results))


def nested(code: CodeType) -> list[CodeType]:
    """`code`, and the code objects of the functions nested in it at any depth."""
    return [code, *(inner for x in code.co_consts if isinstance(x, CodeType) for inner in nested(x))]


@functools.lru_cache(maxsize=4096)
def whole(code: CodeType) -> Line:
    """The union of what all lines of `code` may do, including those of nested functions."""
    return _merged(line for inner in nested(code) for line in lines(inner).values())
