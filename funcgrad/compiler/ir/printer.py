"""A plan as text."""

from collections.abc import Iterator, Mapping, Sequence

from funcgrad.compiler.ir.arrays import Apply, Buffer, Constant, Lazy, View
from funcgrad.compiler.ir.plan import (
    Callback,
    Kernel,
    Loop,
    Native,
    Outlined,
    Statement,
    StopUnless,
    Strips,
    When,
    body_of,
)
from funcgrad.core.types import ArrayType

_ASSIGNMENTS = {None: "=", "add": "+=", "maximum": "max=", "minimum": "min="}


class _Printer:
    def __init__(self, names: Mapping[Buffer, str]) -> None:
        self._names, self._given = dict(names), len(names)

    def _view(self, x: View) -> str:
        """The buffer's name, followed by `[at]` for an offset computed at run time, or `[n:]` for a constant one."""
        buffer, moving, offset = x.buffer, bool(x.gather), x.offset
        while buffer.alias_of:
            moving, offset = moving or bool(buffer.shift), offset + buffer.alias_of.offset
            buffer = buffer.alias_of.buffer
        name = self._names.setdefault(buffer, f"b{len(self._names) - self._given}")
        return f"{name}[at]" if moving else f"{name}[{offset}:]" if offset else name

    def _kernel(self, kernel: Kernel) -> Iterator[str]:
        """Each value that several others need gets a line of its own."""
        values, texts = kernel.values(), dict[Lazy, str]()
        needed = [y for x in values if type(x) is Apply and x not in kernel.loads for y in x.operands]
        seen, shared = set[Lazy](), set[Lazy]()
        for x in (*needed, *(store.value for store in kernel.stores)):
            (shared if x in seen else seen).add(x)
        temporaries = 0
        for x in values:
            if type(x) is View:
                texts[x] = self._view(x)
            elif type(x) is Constant:
                texts[x] = str(x.number)
            elif type(x) is Apply and x in kernel.loads:
                texts[x] = texts[kernel.loads[x]]
            elif type(x) is Apply:
                texts[x] = f"{x.rule.__name__.strip('_<>')}({', '.join(texts[y] for y in x.operands)})"
                if x in shared or len(texts[x]) > 60:
                    yield f"t{temporaries} = {texts[x]}"
                    texts[x], temporaries = f"t{temporaries}", temporaries + 1
        for store in kernel.stores:
            yield f"{self._view(store.dest)} {_ASSIGNMENTS[store.combine]} {texts[store.value]}"

    def _heading(self, statement: Statement) -> str:
        match statement:
            case Kernel(shape):
                return f"kernel, over {list(shape)}:"
            case Native(title=title, kernel=kernel, tasks=tasks, operands=operands):
                title += f" on {tasks} threads" * (tasks > 1)
                if kernel:
                    return f"{title}, over {list(kernel.shape)}:"
                typed = (f"{self._view(x)}: {ArrayType(x.shape, x.dtype)}" for x in operands)
                return f"{title} into {next(typed)} from {', '.join(typed)}"
            case Callback(title=title, operands=operands):
                return f"call Python: {title}" + (f", on {', '.join(map(self._view, operands))}" if operands else "")
            case When(condition, rare=rare, taken=taken):
                return f"{'guard: ' * rare}if {'not ' * (not taken)}{self._view(condition)}:"
            case Loop(index, most_steps=steps):
                return f"loop{f' of up to {steps} steps' if steps else ''}, counting in {self._view(index)}:"
            case StopUnless(condition):
                return f"leave the loop unless {self._view(condition)}"
            case Strips(tasks=tasks):
                return f"in {tasks} strips, one for each thread:"
            case Outlined():
                return "in a function of its own:"

    def block(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            source = statement.source if isinstance(statement, Loop | Callback) else None
            yield self._heading(statement) + (f"  # line {source.line}" if source else "")
            kernel = statement.kernel if isinstance(statement, Native) else statement
            inner = self._kernel(kernel) if isinstance(kernel, Kernel) else self.block(body_of(statement))
            yield from (f"  {line}" for line in inner)


def listing(statements: Sequence[Statement], names: Mapping[Buffer, str] | None = None) -> str:
    """The statements after any pass. Buffers that have no name are numbered."""
    return "\n".join(_Printer(names or {}).block(statements))
