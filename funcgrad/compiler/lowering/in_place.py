"""Finding the carries of a loop that can be updated in place, so that a step costs only the rows that it touches."""

from collections import defaultdict

from funcgrad.compiler.ir.arrays import TINY, size_of
from funcgrad.core.graph import Atom, Graph, Node
from funcgrad.ops.indexing import add_at, getitem, setitem


def overwritable(body: Graph, consts: int, carries: int) -> dict[int, list[Atom]]:
    """Map the position of each carry that can be updated in place to its successive versions within a step.

    The versions all alias one buffer. The list is empty for a carry that never changes.
    """
    users: defaultdict[Atom, list[Node]] = defaultdict(list)
    for node in body.nodes:
        for atom in node.inputs:
            users[atom].append(node)
    found = {}
    for i, (first, last) in enumerate(zip(body.inputs[consts : consts + carries], body.outputs, strict=False)):
        versions = [] if first is last else _versions(first, last, body, users)
        if versions is not None and size_of(first.type) > TINY:
            found[i] = versions
    return found


def _versions(first: Atom, last: Atom, body: Graph, users: dict[Atom, list[Node]]) -> list[Atom] | None:
    """The chain of indexed writes from `first` to `last`, or None if it should not be done in place.

    Each version may be read only by indexing, and only before the one write that makes the next.
    """
    versions, reads, writes = [first], list(users[last]), []
    while (version := versions[-1]) is not last:
        if not users[version] or users[version][-1].primitive not in (setitem, add_at):
            return None
        *earlier, write = users[version]
        if write.inputs[0] is not version or version in write.inputs[1:]:
            return None
        reads += earlier
        writes.append(write)
        versions.append(write.outputs[0])
    if any(read.primitive is not getitem or read.inputs[0] not in versions for read in reads):
        return None
    if sum(atom in versions for atom in body.outputs) > 1 or any(x in versions for r in reads for x in r.inputs[1:]):
        return None
    # If a step touches over half of the array, one fused pass into a second buffer is quicker.
    parts = [*(read.outputs[0] for read in reads), *(write.inputs[1] for write in writes)]
    return versions if sum(size_of(part.type) for part in parts) <= size_of(first.type) // 2 else None
