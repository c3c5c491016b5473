"""The backward pass over a tape's brief entries, by the primitives' own rules, for as long as cotangents are plain."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import float32, float64, ndarray  # Python cannot cache a lookup in NumPy's namespace

from funcgrad.transforms import cotangents
from funcgrad.transforms.cotangents import SCALARS, Total
from funcgrad.transforms.scalars import DOUBLE, READ, WRITE, in_full, rules_of
from funcgrad.transforms.tape_activity import Activities, faults

_PLAIN = SCALARS | {ndarray, Total}


def _pull_read(sums: dict, entry: tuple[Any, ...], first_result: int) -> bool:
    """Add to the array's sum in place. If the cotangents do not allow that, nothing is done and the result is False."""
    number, _, (parent, shape, dtype), at = entry
    if type(g := sums[number]) not in _PLAIN:
        return False
    if (total := sums.get(parent)) is None:
        total = sums[parent] = Total(np.zeros(shape, dtype), np.zeros(shape, bool) if parent >= first_result else None)
    elif type(total) is not Total:
        return False
    del sums[number]
    g, mask = (g.value, g.mask) if type(g) is Total else (g, None)
    total.value[at] += g
    if total.mask is not None:
        total.mask[at] = True if mask is None else total.mask[at] | mask
    return True


def _pull_write(sums: dict, entry: tuple[Any, ...]) -> bool:
    """Pass the array's sum on in place, with what was overwritten discarded. The result is as for `_pull_read`."""
    number, _, (before, shape, _), at, part = entry
    if before in sums or (total := cotangents.taken_as_total(sums, number, shape)) is None:
        return False
    if total.mask is None:
        total.mask = np.ones(shape, bool)
    if part:
        parent, d, mask = part[0], total.value[at], total.mask[at]
        if type(d) is ndarray:  # nothing else has used a view's new value
            sums[parent] = Total(d.copy("K"), mask.copy("K"))
        elif mask:
            sums[parent] = cotangents.add(sums[parent], d) if parent in sums else d
    total.value[at], total.mask[at] = 0.0, False
    sums[before] = total
    return True


def pull_quickly(entries: list[tuple[Any, ...]], sums: dict, known: Activities, first_result: int) -> Iterator[tuple]:
    """Pop all the entries. Pull the brief ones whose cotangents are plain, and yield the others in turn, in full."""
    while entries:
        entry = entries.pop()
        number, name = entry[0], entry[1]
        if type(name) is not str:
            yield entry
        elif number not in sums:
            continue
        elif name is READ:
            if not _pull_read(sums, entry, first_result):
                yield in_full(entry)
        elif name is WRITE:
            if not _pull_write(sums, entry):
                yield in_full(entry)
        elif type(sums[number]) is float64 or type(sums[number]) is float32:
            g = sums.pop(number)
            for place, rule, count, get in rules_of(name):
                if (slot := entry[place]) is None:
                    continue
                d = rule(g) if not count else rule(g, get(entry)) if count == 1 else rule(g, *get(entry))
                if d is None:
                    continue
                parent, _, dtype = slot
                if known.faults != faults.count:
                    d = known.cleared(d, parent, in_full(entry))
                if type(d) is not float64 or dtype is not DOUBLE:
                    d = cotangents.fit(d, (), dtype)
                if parent in sums:
                    earlier = sums[parent]
                    d = earlier + d if type(earlier) is type(d) is float64 else cotangents.add(earlier, d)
                sums[parent] = d
        else:
            yield in_full(entry)
