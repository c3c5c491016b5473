"""Random Python source of a function `f(x, data, picks)`, with loops, branches, early exits, aliases and writes.

`x` and `data` are vectors of floats, `picks` is a vector of indices, and the result is a float.

- It ends, since each `while` first advances a counter that nothing else assigns.
- It stays finite, since no expression exceeds the largest stored number by more than a constant.
- Rounding decides no branch, since floats are compared and truncated only after an offset that nothing else adds.
"""

import dataclasses
import linecache
import random
import zlib

N = 4  # the length of the arguments, and of each side of a matrix
MAX_LOOPS = 3  # around any statement, counting those of its callers

FEATURES = (
    *("range", "steps", "data_bounds", "for_array", "enumerate", "zip", "reversed", "while", "comprehensions"),
    *("if", "elif", "else", "break", "continue", "loop_else", "return"),
    *("and_or", "not", "chained", "conditional", "min_max", "abs", "int", "math"),
    *("scalar_swaps", "array_swaps", "helpers", "closures", "objects"),
    *("matrices", "views", "aliases", "rebinding", "copies", "whole_arrays"),
    *("negative_indices", "data_indices", "data_slices"),
    *("first_set", "one_sided", "unbound", "assert", "raise", "bad_indices", "bad_domains"),
)

HEADER = "import math\n\nimport numpy as np\n\nWEIGHTS = np.array([0.9, -0.6, 0.4, 0.7])\n"


@dataclasses.dataclass
class Scope:
    """What the code at some place may use. A name may be an attribute, such as `self.level`."""

    floats: list  # that it may assign
    vectors: list  # of length N, which it may write into and rebind
    counters: list = dataclasses.field(default_factory=list)  # integers in [0, N) that it may assign
    matrices: list = dataclasses.field(default_factory=list)
    constants: list = dataclasses.field(default_factory=list)  # floats that it only reads
    indices: list = dataclasses.field(default_factory=list)  # integers in [0, N) that it only reads
    callees: list = dataclasses.field(default_factory=list)  # pairs of a name and the depth of its loops
    total: str = "total"  # only added to, so that overwritten values still reach the result
    loops: int = 0
    in_loop: bool = False

    def inner(self, **changes):
        """A copy for a block, whose new variables are forgotten after it."""
        lists = {name: list(x) for name, x in vars(self).items() if type(x) is list}
        return dataclasses.replace(self, **lists | changes)


def indented(lines):
    return [f"    {line}" if line else "" for line in lines]


class Writer:
    """Expressions are strings that can stand as an operand, and statements are lists of lines."""

    def __init__(self, rng, features):
        self.rng, self.features = rng, features
        self.names = self.budget = self.deepest = 0

    def has(self, needs):
        return all(name in self.features for name in needs.split())

    def chance(self, probability, needs=""):
        return self.has(needs) and self.rng.random() < probability

    def pick(self, *options):
        """Call one of some `(weight, features needed, function)`."""
        weights = [weight * self.has(needs) for weight, needs, _ in options]
        return self.rng.choices(options, weights)[0][2]()

    def one(self, *items):
        return self.rng.choice(items)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def factor(self):
        return self.one(0.3, 0.4, 0.6, 0.7, 0.8, 0.9, -0.5, -0.8)

    def offset(self):
        return f"0.{self.rng.randrange(500):03}{self.one(13, 37, 71)}"

    # Integers

    def index(self, s, depth=1):
        """In [0, N)."""
        known = s.indices * 2 + s.counters

        def smaller():
            return self.index(s, depth - 1)

        def scaled():
            return f"3 * {self.value(s, 0)} + {self.offset()}"

        return self.pick(
            (2, "", lambda: str(self.rng.randrange(N))),
            (6 * bool(known), "", lambda: self.one(*known)),
            (2 * depth * bool(known), "", lambda: f"(({smaller()} {self.one(*'+-*')} {self.one(*known)}) % {N})"),
            (depth * bool(known), "", lambda: self.one("({} // 2)", f"({N - 1} - {{}})").format(self.one(*known))),
            (depth, "data_indices", lambda: f"picks[{smaller()}]"),
            (depth, "data_indices int", lambda: f"({self.one('int', 'int', 'round')}({scaled()}) % {N})"),
            (depth / 2, "data_indices int math", lambda: f"(math.{self.one('floor', 'ceil')}({scaled()}) % {N})"),
            (depth / 2, "data_indices", lambda: f"np.argmax({self.vector(s)} + {self.offset()}1 * WEIGHTS)"),
            (depth / 2, "min_max", lambda: self.one(f"min({{}} + 1, {N - 1})", "max({} - 1, 0)").format(smaller())),
            (depth / 3, "abs", lambda: f"abs({smaller()} - {smaller()})"),
            (depth / 3, "and_or", lambda: f"({smaller()} {self.one('and', 'or')} {smaller()})"),
            (depth / 3, "conditional", lambda: f"({smaller()} if {self.condition(s, 0)} else {smaller()})"),
        )

    def subscript(self, s, depth=1):
        index = self.index(s, depth)
        return self.pick(
            (10, "", lambda: index),
            (2, "negative_indices", lambda: self.one(f"{index} - 1", f"-1 - {index}", "-1", f"-{N}")),
            (0.1 * (not index.isdigit()), "bad_indices", lambda: self.one(f"{index} + 1", f"-2 - {index}")),
        )

    def bound(self, s):
        """In [0, N]."""
        return self.pick(
            (2, "", lambda: self.one("2", "3", str(N), f"len({self.one(*s.vectors)})")),
            (2 * bool(s.indices), "", lambda: self.one(*s.indices) + self.one("", " + 1")),
            (2, "data_bounds", lambda: f"picks[{self.index(s, 0)}]" + self.one("", " + 1")),
            (len(s.counters), "data_bounds", lambda: f"{self.one(*s.counters)} + 1"),
            (1, "data_bounds int", lambda: f"int(2 + 2 * {self.bounded(s, 0)} + {self.offset()})"),
        )

    # Floats

    def entry(self, s, depth=1):
        def of_matrix():
            form = self.one("{}[{}, {}]", "{}[{}, {}]", "{}[{}][{}]")
            return form.format(self.one(*s.matrices), self.subscript(s, depth), self.subscript(s, 0))

        return self.pick(
            (3, "", lambda: f"{self.one(*s.vectors)}[{self.subscript(s, depth)}]"),
            (2 * bool(s.matrices), "", of_matrix),
        )

    def bounded(self, s, depth):
        """In [-1, 1]."""
        u = self.value(s, depth)
        return self.pick(
            (1, "", lambda: f"np.{self.one('sin', 'tanh')}({u})"),
            (1, "", lambda: f"({self.factor()} / (1 + {u} ** 2))"),
            (3, "math", lambda: f"math.{self.one('sin', 'cos', 'tanh')}({u})"),
            (1, "math", lambda: self.one("math.exp(-{} ** 2)", "(1 / math.hypot(1.0, {}))").format(u)),
        )

    def value(self, s, depth=2):
        if depth <= 0 or self.chance(0.15):
            return self.pick(
                (4, "", lambda: self.one(*s.floats, *s.constants, *s.constants)),
                (4, "", lambda: self.entry(s, int(depth == 0))),
                (0.5, "", lambda: f"data[{self.index(s, 0)}]"),
            )

        def u():
            return self.value(s, depth - 1)

        def several():
            return ", ".join([u(), *(self.one(u, self.offset)() for _ in range(self.one(1, 1, 2)))])

        callees = [callee for callee in s.callees if s.loops + callee[1] <= MAX_LOOPS]
        return self.pick(
            (3, "", lambda: f"({u()} * {self.bounded(s, depth - 1)})"),
            (3, "", lambda: f"({self.factor()} * {u()} {self.one(*'+-')} {self.bounded(s, depth - 1)})"),
            (2, "", lambda: f"(({u()} {self.one(*'+-')} {u()}) / 2)"),
            (1, "", lambda: f"({u()} / (1 + {self.index(s)}))"),
            (0.3, "", lambda: f"({u()} * ({self.comparison(s)}))"),
            (2, "min_max", lambda: f"{self.one('min', 'max')}({several()})"),
            (0.3, "min_max", lambda: f"{self.one('min', 'max')}({self.vector(s)})"),
            (1, "abs", lambda: f"abs({u()} - {self.offset()})"),
            (1, "math", lambda: f"math.{self.one('sqrt', 'log')}(1 + {u()} ** 2)"),
            (1.5, "conditional", lambda: f"({u()} if {self.condition(s, depth - 1)} else {u()})"),
            (1, "conditional", lambda: self.protected(s)),
            (0.3, "math bad_domains", lambda: f"math.{self.one('sqrt', 'log')}({u()} + 1{self.offset()[1:]})"),
            (1, "whole_arrays", lambda: self.one("np.mean({})", "({}.sum() / 4)", "{}.max()").format(self.vector(s))),
            (0.5, "whole_arrays", lambda: f"np.tanh({self.vector(s)} @ {self.vector(s)})"),
            (2, "data_slices", lambda: self.of_slices(s)),
            (0.5, "comprehensions", lambda: self.comprehension(s)),
            (3 * bool(callees), "", lambda: self.call(s, callees)),
        )

    def protected(self, s):
        """A conditional expression whose untaken side would fail."""
        u, i, v = self.one(*s.floats), self.index(s, 0), self.one(*s.vectors)
        return self.pick(
            (1, "", lambda: f"({v}[{i} + 1] if {i} + 1 < len({v}) else {u})"),
            (1, "", lambda: f"({u} / {i} if {i} else {self.offset()})"),
            (2, "math", lambda: f"(math.{self.one('sqrt', 'log')}({u}) if {u} > 0.2{self.offset()[2:]} else {u})"),
        )

    def span(self, s):
        """A slice whose length depends on data, and may be 0."""
        i, j = f"picks[{self.index(s, 0)}]" if self.chance(0.3) else self.index(s), self.index(s, 0)
        return self.pick(
            (4, "", lambda: self.one(f":{i}", f"{i}:", f"{i} + 1 :", f"{j} : {i} + 1", f"{i} : {i} + 2")),
            (1, "steps", lambda: self.one(f"{i}::2", f"{i}::-1", f":{i}:-1")),
            (1, "negative_indices", lambda: self.one(f":-{i}", f"-{i}:", f"{i}:-1")),
        )

    def of_slices(self, s):
        span, a, b = self.span(s), self.vector(s), self.vector(s)
        return self.one(
            f"({a}[{span}].sum() / 4)", f"np.tanh({a}[{span}] @ {b}[{span}])", f"np.sum(np.sin({a}[{span}]))"
        )

    def comprehension(self, s):
        inner = s.inner(loops=s.loops + 1, callees=[])
        inner.constants.append(item := self.name("e"))
        clause = f" if {self.comparison(inner)}" if self.chance(0.4, "if") else ""
        items = f"{self.bounded(inner, 1)} for {item} in {self.vector(s)}{clause}"
        return self.one(f"sum({items})", f"sum([{items}])")

    def call(self, s, callees):
        name, loops = self.one(*callees)
        self.deepest = max(self.deepest, s.loops + loops)
        first = self.vector(s)
        second = first if self.chance(0.2, "aliases") else self.vector(s)
        return f"{name}({first}, {second}, {self.value(s, 0)}, {self.index(s, 0)}, data, picks)"

    # Conditions

    def comparison(self, s):
        right = self.one("", f"{self.value(s, -1)} - ") + self.offset()
        return f"{self.value(s, self.one(-1, -1, 0))} {self.one('<', '>', '<=', '>=')} {right}"

    def condition(self, s, depth=1):
        def c():
            return self.condition(s, depth - 1)

        def in_range():
            i, v = self.index(s, 0), self.one(*s.vectors)
            test = f"{v}[{i} + 1] > {self.offset()}"
            return self.one(f"({i} < {N - 1} and {test})", f"({i} == {N - 1} or {test})")

        known = s.indices + s.counters
        return self.pick(
            (5, "", lambda: self.comparison(s)),
            (depth, "", lambda: f"{self.value(s, 1)} > {self.offset()}"),
            (2 * bool(known), "", lambda: f"{self.one(*known)} {self.one('==', '!=', '<', '>=')} {self.index(s, 0)}"),
            (0.5 * bool(known), "", lambda: self.one(*known) + self.one("", " % 2")),
            (0.5, "whole_arrays", lambda: f"np.{self.one('any', 'all')}({self.vector(s)} < {self.offset()})"),
            (3 * depth, "and_or", lambda: f"({c()} {self.one('and', 'or')} {c()})"),
            (depth, "and_or", in_range),
            (1.5 * depth, "not", lambda: f"not {c()}"),
            (1, "chained", lambda: f"-{self.offset()} < {self.value(s, depth)} <= {self.offset()}"),
            (0.5, "chained", lambda: f"0 < {self.index(s, 0)} <= {self.index(s, 0)}"),
        )

    def rarely(self, s):
        """A condition that is seldom true, since a call that raises has no derivative to check."""
        return f"{self.value(s, 1)} > 1{self.offset()[1:]}"

    # Arrays

    def vector(self, s):
        """A vector of length N that exists already, or a view of one."""

        def of_matrix():
            return self.one("{}[{}]", "{}[:, {}]", "{}.T[{}]").format(self.one(*s.matrices), self.subscript(s, 0))

        return self.pick(
            (6, "", lambda: self.one(*s.vectors)),
            (1, "views", lambda: self.one(*s.vectors) + self.one("[::-1]", "[:]")),
            (3 * bool(s.matrices), "views", of_matrix),
            (0.5 * bool(s.matrices), "views", lambda: f"{self.one(*s.matrices)}[1:3, :][{self.index(s, 0)} % 2]"),
        )

    def new_vector(self, s):
        a, b = self.vector(s), self.vector(s)
        return self.pick(
            (
                1,
                "",
                lambda: self.one(f"np.zeros({N})", f"np.zeros_like({a})", f"np.full({N}, 0.5 * {self.value(s, 0)})"),
            ),
            (1, "", lambda: f"np.array([{', '.join(self.value(s, 0) for _ in range(N - 1))}, {self.factor()}])"),
            (1, "", lambda: f"{self.factor()} * {a}"),
            (3, "copies", lambda: self.one(f"{a}.copy()", f"np.array({a})", f"np.copy({a})")),
            (2, "whole_arrays", lambda: self.one(f"({a} - {b}) / 2", f"{a} * np.cos({b})", f"np.roll({a}, 1)")),
            (1, "whole_arrays", lambda: f"np.where({a} > {self.offset()}, {b}, {self.value(s, 0)})"),
            (bool(s.matrices), "whole_arrays", lambda: f"np.tanh({self.one(*s.matrices)} @ {a})"),
            (1, "data_indices copies", lambda: f"{a}[picks]"),
        )

    def any_vector(self, s):
        def either():
            return f"{self.vector(s)} if {self.condition(s, 0)} else {self.vector(s)}"

        return self.pick(
            (2, "", lambda: self.new_vector(s)),
            (3, "aliases", lambda: self.vector(s)),
            (1, "aliases conditional", either),
        )

    def whole_array(self, s):
        name, a, b = self.one(*s.vectors), self.vector(s), self.vector(s)
        to, source = self.one(("1:", ":-1"), (":-1", "1:"), ("::2", "1::2"), (":2", "2:"))

        def of_matrix():
            m = self.one(*s.matrices)
            return self.one(f"{m} *= {self.factor()}", f"{m} += np.outer(np.sin({a}), WEIGHTS)", f"{m}[:] = {m}.T")

        return self.pick(
            (2, "", lambda: f"{a}[:] = {self.one(self.new_vector, self.vector, self.value)(s)}"),
            (2, "", lambda: f"{name} {self.one('+=', '-=', '*=')} {self.one(f'np.sin({b})', self.bounded(s, 1))}"),
            (2, "", lambda: self.one(f"{a}[{to}] = {b}[{source}]", f"{a}[{to}] += np.sin({b}[{source}])")),
            (0.5, "", lambda: f"{name}[{b} > {self.offset()}] = {self.value(s, 0)}"),
            (0.5, "data_indices", lambda: f"{name}[picks] += {self.bounded(s, 0)}"),
            (2 * bool(s.matrices), "", of_matrix),
        )

    def slice_write(self, s):
        span, a, b = self.span(s), self.vector(s), self.vector(s)
        return self.one(
            f"{a}[{span}] = {self.value(s, 1)}",
            f"{a}[{span}] = {b}[{span}]",
            f"{a}[{span}] -= {self.bounded(s, 0)} * np.sin({b}[{span}])",
        )

    # Statements

    def assignment(self, s, target):
        if self.chance(0.4):
            return f"{target} {self.one('+=', '-=', '*=')} {self.bounded(s, 1)}"
        return f"{target} = {self.value(s)}"

    def declared(self, names, stem, expression):
        names.append(name := self.name(stem))
        return f"{name} = {expression}"

    def scalar_swap(self, s):
        a, b = (self.entry(s) if self.chance(0.5) else self.one(*s.floats) for _ in range(2))
        return f"{a}, {b} = {b}, {self.one(a, a, self.value(s, 1))}"

    def array_swap(self, s):
        if s.matrices and self.chance(0.4):
            m, i, j = self.one(*s.matrices), self.index(s, 0), self.index(s)
            # The last is a well-known mistake, which leaves two equal rows.
            return self.one(
                f"{m}[[{i}, {j}]] = {m}[[{j}, {i}]]",
                f"{m}[{i}], {m}[{j}] = {m}[{j}].copy(), {m}[{i}].copy()",
                f"{m}[{i}], {m}[{j}] = {m}[{j}], {m}[{i}]",
            )
        a, b = self.rng.sample(s.vectors, 2)
        return f"{a}, {b} = {b}, {a}"

    def simple(self, s):
        callees = [callee for callee in s.callees if s.loops + callee[1] <= MAX_LOOPS]
        return self.pick(
            (4, "", lambda: self.assignment(s, self.one(*s.floats))),
            (5, "", lambda: self.assignment(s, self.entry(s))),
            (3, "", lambda: f"{s.total} += {self.value(s)}"),
            (1.5 * bool(s.counters), "", lambda: f"{self.one(*s.counters)} = ({self.index(s)} + 1) % {N}"),
            (1, "", lambda: self.declared(s.floats, "t", self.value(s))),
            (1.5, "", lambda: self.declared(s.vectors, "v", self.any_vector(s))),
            (1.5, "rebinding", lambda: f"{self.one(*s.vectors)} = {self.any_vector(s)}"),
            (1.5, "scalar_swaps", lambda: self.scalar_swap(s)),
            (1.5, "array_swaps", lambda: self.array_swap(s)),
            (2.5, "whole_arrays", lambda: self.whole_array(s)),
            (2, "data_slices", lambda: self.slice_write(s)),
            (3 * bool(callees), "", lambda: self.one("", f"{s.total} += ") + self.call(s, callees)),
            (0.5, "assert", lambda: f"assert not {self.rarely(s)}" + self.one("", ", 'too large'")),
        )

    def block(self, s, last=()):
        lines = self.statement(s)
        while self.budget > 0 and self.chance(0.55):
            lines += self.statement(s)
        return indented([*lines, *last])

    def statement(self, s):
        self.budget -= 1
        nests = self.budget > 0
        loops = nests * (s.loops < MAX_LOOPS) * (3 if s.in_loop else 8)
        can_iterate = self.has("range") or self.has("for_array")
        error = self.one("ValueError('too large')", "OverflowError", "RuntimeError(f'{picks.shape} failed')")
        return self.pick(
            (10, "", lambda: [self.simple(s)]),
            (loops * can_iterate, "", lambda: self.for_loop(s)),
            (loops / 2, "while", lambda: self.while_loop(s)),
            (4 * nests, "if", lambda: self.branches(s)),
            (1.5 * s.in_loop, "if break", lambda: self.leaving(s, "break")),
            (1.5 * s.in_loop, "if continue", lambda: self.leaving(s, "continue")),
            (0.7, "if return", lambda: self.leaving(s, f"return {self.result(s)}")),
            (0.3, "if raise", lambda: [f"if {self.rarely(s)}:", f"    raise {error}"]),
            (nests, "first_set if else", lambda: self.set_in_both_branches(s)),
            (loops / 5, "first_set range", lambda: self.set_in_loop(s, str(self.one(1, 2, 3)))),
            (loops / 10, "unbound range", lambda: self.set_in_loop(s, self.bound(s))),
            (nests * 0.7, "one_sided if", lambda: self.set_in_one_branch(s)),
        )

    def leaving(self, s, statement):
        head = f"if {self.condition(s)}:"
        return [head, *(self.block(s.inner(), [statement]) if self.chance(0.4) else indented([statement]))]

    def branches(self, s):
        heads = [f"if {self.condition(s)}:"]
        while self.chance(0.3, "elif"):
            heads.append(f"elif {self.condition(s)}:")
        heads += ["else:"] * self.chance(0.5, "else")
        exits = [name for name in ("break", "continue") if s.in_loop and self.has(name)]
        lines = []
        for head in heads:
            lines += [head, *self.block(s.inner(), [self.one(*exits)] if exits and self.chance(0.15) else [])]
        return lines

    def set_in_both_branches(self, s):
        names, make = self.one((s.floats, self.value), (s.floats, self.value), (s.vectors, self.any_vector))
        name, lines = self.name("late"), []
        for head in f"if {self.condition(s)}:", "else:":
            lines += [head, *self.block(s.inner(), [f"{name} = {make(s)}"])]
        names.append(name)
        return lines

    def set_in_one_branch(self, s):
        flag, name = self.name("flag"), self.name("late")
        lines = [f"{flag} = {self.condition(s)}", f"if {flag}:", f"    {name} = {self.value(s)}", *self.statement(s)]
        again = self.condition(s) if self.chance(0.3, "unbound") else flag
        return [*lines, f"if {again}:", f"    {s.total} += {name}"]

    def set_in_loop(self, s, count):
        body, i, name = self.loop_scope(s), self.name("i"), self.name("late")
        body.indices.append(i)
        lines = [f"for {i} in range({count}):", f"    {name} = {self.value(body)}", *self.block(body)]
        s.floats.append(name)
        s.indices.append(i)
        return [*lines, f"{s.total} += {name}"]

    def loop_scope(self, s):
        self.deepest = max(self.deepest, s.loops + 1)
        return s.inner(loops=s.loops + 1, in_loop=True)

    def loop_else(self, s):
        return ["else:", *self.block(s.inner())] if self.chance(0.3, "loop_else") else []

    def iterable(self, s, body):
        """A target and up to N items for it. The target's names are added to `body`."""

        def target(names, stem):
            names.append(name := self.name(stem))
            return name

        def over_range():
            stop, start, step = self.bound(s), self.index(s, int(self.has("data_bounds"))), self.one(1, 2, 3)
            arguments = self.pick(
                (3, "", lambda: stop),
                (1, "", lambda: f"{start}, {stop}"),
                (1, "steps", lambda: self.one(f"{start}, {stop}, {step}", f"{stop} - 1, -1, -{step}")),
                (0.5, "steps data_bounds", lambda: f"0, {stop}, 1 + picks[{self.index(s, 0)}]"),
            )
            return target(body.indices, "i"), f"range({arguments})"

        name, items = self.pick(
            (6, "range", over_range),
            (2, "for_array", lambda: (target(body.constants, "e"), self.vector(s))),
            (1, "for_array data_indices", lambda: (target(body.indices, "i"), "picks")),
            (1, "for_array data_slices", lambda: (target(body.constants, "e"), f"{self.vector(s)}[{self.span(s)}]")),
            (bool(s.matrices), "for_array views", lambda: (target(body.vectors, "row"), self.one(*s.matrices))),
        )
        return name, f"reversed({items})" if self.chance(0.2, "reversed") else items

    def for_loop(self, s):
        body = self.loop_scope(s)
        target, items = self.iterable(s, body)
        if self.chance(0.25, "zip"):
            other, more = self.iterable(s, body)
            target, items = f"({target}, {other})", f"zip({items}, {more})"
        if self.chance(0.25, "enumerate"):
            count, start = self.name("i"), self.one(0, 0, 1)
            body.indices.append(f"({count} - 1)" if start else count)
            target, items = f"{count}, {target}", f"enumerate({items}{', 1' * start})"
        return [f"for {target} in {items}:", *self.block(body), *self.loop_else(s)]

    def while_loop(self, s):
        body, c = self.loop_scope(s), self.name("c")

        def counted():
            more = f" and {self.condition(s)}" if self.chance(0.6, "and_or") else ""
            body.indices.append(f"({c} - 1)")
            return [f"{c} = 0", f"while {c} < {self.bound(s)}{more}:", f"    {c} += 1"]

        def timed():
            body.constants.append(c)
            step = f"0.6 + 0.3 * {self.bounded(s, 0)}"
            return [f"{c} = 0.0", f"while {c} < 1{self.offset()[1:]}:", f"    {c} += {step}"]

        def endless():
            body.indices.append(c)
            start = [f"{c} = {self.bound(s)}", "while True:"]
            return [*start, *indented([f"{c} = {c} - 1", f"if {c} < 0:", "    break"])]

        head = self.pick((3, "", counted), (2, "", timed), (1, "if break", endless))
        lines = [*head, *self.block(body), *self.loop_else(s)]
        return [*lines, f"{s.total} += 0.1 * {c}"] if self.chance(0.3) else lines

    # Functions

    def result(self, s):
        """Of `f`, a sum of all its variables. Another function's is small enough to store."""
        if s.total != "total":
            return f"0.5 * {self.value(s, 1)} + np.sin({s.total} / 4)"
        terms = [f"{self.factor()} * {name}" for name in s.floats + s.counters]
        terms += [f"{self.factor()} * (WEIGHTS @ {name})" for name in s.vectors]
        return " + ".join(["total", *terms, *(f"WEIGHTS @ {name} @ WEIGHTS[::-1]" for name in s.matrices)])

    def body(self, s, size):
        self.budget, lines = size, [f"{s.total} = {self.one('0.0', '0.0', '0')}"]
        while self.budget > 0:
            lines += self.statement(s)
        return [*lines, f"return {self.result(s)}"]

    def function(self, name, outer, first="", prologue=()):
        """Its lines, and the depth of its loops. It can also use all that `outer` has."""
        s = outer.inner(total="subtotal", loops=1)
        s.vectors += ["p", "q"]
        s.floats.append("u")
        s.indices.append("j")
        self.deepest = 1
        lines = [*prologue, *self.body(s, self.rng.randint(1, 4))]
        return [f"def {name}({first}p, q, u, j, data, picks):", *indented(lines)], self.deepest - 1

    def module(self, size):
        s, definitions = Scope(floats=["r"], vectors=["x"]), []
        while self.chance(0.7 / (1 + len(s.callees)), "helpers"):
            lines, loops = self.function(name := self.name("helper"), Scope([], [], callees=s.callees))
            definitions.append(lines)
            s.callees.append((name, loops))

        start = [f"r = x[{self.rng.randrange(N)}]"]
        start.append(f"s = {self.one('0', '0.0', '1.0', 'x[1] * data[0]', 'float(x[2])')}")
        start.append(f"k = {self.one('0', '1', 'picks[0]') if self.has('data_indices') else 0}")
        s.floats.append("s")
        s.counters.append("k")
        for name in "ab"[: self.one(1, 2, 2)]:
            start.append(f"{name} = {self.new_vector(s)}")
            s.vectors.append(name)
        if self.chance(0.7, "matrices"):
            start.append("m = " + self.one(f"np.zeros(({N}, {N}))", f"np.eye({N})", *["np.outer(x, data)"] * 2))
            s.matrices.append("m")

        if self.chance(0.6, "objects"):
            own = Scope(["self.level"], ["self.state"], ["self.cursor"], callees=s.callees)
            lines, loops = self.function("step", own, first="self, ")
            state = self.one("v", "v.copy()") if self.has("aliases") else "v.copy()"
            fields = ["self.level = v[0]", "self.cursor = 0", f"self.state = {state}"]
            definitions.append(["class Model:", *indented(["def __init__(self, v):", *indented(fields), "", *lines])])
            start.append(f"model = Model({self.vector(s)})")
            s.floats.append("model.level")
            s.vectors.append("model.state")
            s.counters.append("model.cursor")
            s.callees.append(("model.step", loops))
        if self.chance(0.6, "closures"):
            shared = ", ".join(name for name in s.floats + s.counters + s.vectors + s.matrices if "." not in name)
            lines, loops = self.function("closure", s, prologue=[f"nonlocal {shared}"])
            start += ["", *lines, ""]
            s.callees.append(("closure", loops))

        definitions.append(["def f(x, data, picks):", *indented(start + self.body(s, size))])
        return "\n\n".join([HEADER, *("\n".join(lines) + "\n" for lines in definitions)])


def random_source(seed, features=FEATURES):
    """Most seeds use only some of `features`, which then meet each other more often."""
    if unknown := set(features) - set(FEATURES):
        raise ValueError(f"unknown features: {sorted(unknown)}")
    rng = random.Random(seed)
    share = rng.choice([0.5, 0.7, 0.85, 1.0])
    chosen = {name for name in FEATURES if rng.random() < share or name in ("range", "if")}
    return Writer(rng, chosen & set(features)).module(size=rng.choice([3, 5, 8, 12, 18]))


def load(source):
    """The function `f` that `source` defines. Its lines are in `linecache`, as a notebook's are."""
    file = f"<random source {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"__name__": "random_program"}
    exec(compile(source, file, "exec"), namespace)
    return namespace["f"]


def random_arguments(rng):
    return rng.uniform(-1, 1, N), rng.uniform(-1, 1, N), rng.integers(N, size=N)
