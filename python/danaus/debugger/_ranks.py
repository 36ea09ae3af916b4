"""The SPEC of `cast NAME ranks(SPEC)`: `3`, `0,1`, `2:7:2`, or `host=2:4, gpu=(0,3)`."""

import re
import sys
from collections.abc import Callable

from danaus.mesh import Point


def _indices(text: str) -> list[range]:
    ranges = []
    for item in text.strip().removeprefix("(").removesuffix(")").split(","):
        if match := re.fullmatch(r"(\d+)|(\d*):(\d*)(?::(0*[1-9]\d*)?)?", item.replace(" ", "")):
            only, start, stop, step = match.groups()
            if only:
                ranges.append(range(int(only), int(only) + 1))
            else:
                ranges.append(range(int(start or 0), int(stop or sys.maxsize), int(step or 1)))
        else:
            raise ValueError(f"{item.strip()!r} is neither an index nor START:STOP:STEP")
    return ranges


def _holds(ranges: list[range], index: int) -> bool:
    return any(index in indices for indices in ranges)


def parse(spec: str) -> Callable[[Point], bool]:
    """Returns a test of whether `spec` selects a point, or raises ValueError."""
    head, *terms = re.split(r"(?:^|,)\s*(\w+)\s*=", spec)
    if not terms:
        ranks = _indices(spec)
        return lambda point: _holds(ranks, point.rank)
    if head:
        raise ValueError(f"{spec!r} mixes ranks with dimensions")
    dims = {label: _indices(text) for label, text in zip(terms[::2], terms[1::2], strict=True)}
    return lambda point: all(
        label in point and _holds(ranges, point[label]) for label, ranges in dims.items()
    )
