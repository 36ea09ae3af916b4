"""Streams, which of them is active, and lending tensors between them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn, Self

from danaus.tensors._errors import misuse
from danaus.tensors._places import (
    Ambient,
    Handle,
    Memory,
    Place,
    claim_for_writing,
    entry,
    in_backward,
    issue,
    tape,
)
from danaus.tensors._transfers import Give, Take

if TYPE_CHECKING:
    from danaus.tensors._tensor import Tensor

_fresh_numbers = itertools.count()
# A stream takes the number of one that is gone, and with it that one's threads on the procs.
_free_numbers: list[int] = []


class Stream:
    """An ordered queue of work on each proc. Different streams overlap."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self._number = _free_numbers.pop()
        except IndexError:
            self._number = next(_fresh_numbers)
        weakref.finalize(self, _free_numbers.append, self._number)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream stays with its controller")

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Within it, operations run on this stream, and their results belong to it."""
        place = ambient.get().place
        token = ambient.set(Ambient(self, place and place.on(self)))
        try:
            yield
        finally:
            ambient.reset(token)

    def borrow(self, t: Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """Gives a view of `t` that belongs to this stream until the borrow is dropped.

        Meanwhile neither stream may write to it or, if `mutable`, only this one may touch it.
        Gradients do not flow from the view back to `t`.
        """
        from danaus.tensors._tensor import distributed, wrap

        lent = distributed(t, "borrow")._handle
        borrowed = Handle(lent.layout, Memory(lent.memory.place.on(self)))
        borrow = Borrow(lent, borrowed, mutable)
        view = wrap(borrowed)
        view.requires_grad = t.requires_grad
        return view, borrow


def _hand_over(source: Place, inputs: list[Handle], to: Place, outputs: list[Handle]) -> None:
    """The second stream waits until the first has come this far."""
    issue(
        entry(source, Give(to.stream_number).recipe(), inputs, ()),
        entry(to, Take(source.stream_number).recipe(), (), outputs),
    )


class Borrow:
    """Ends at `drop`, or with its `with` block. The lender's stream then waits for the borrower."""

    def __init__(self, lent: Handle, borrowed: Handle, mutable: bool) -> None:
        self._lender, self._borrower = lent.memory, borrowed.memory
        self._mutable = mutable
        self._tape = tape.get()
        self._is_open = True
        if mutable:
            claim_for_writing([self._lender])
        self._lender.check_readable()
        _hand_over(self._lender.place, [lent], self._borrower.place, [borrowed])
        self._borrower.is_read_only = not mutable
        self._account(+1)

    def _account(self, change: int) -> None:
        if self._mutable:
            self._lender.is_barred = change > 0
        else:
            self._lender.readers += change
        if self._tape:
            self._tape.borrows ^= {self}

    def _end(self) -> None:
        self._is_open = False
        self._account(-1)
        self._borrower.drop("was borrowed, and the borrow has ended")

    def drop(self) -> None:
        if not self._is_open:
            return
        if tape.get() is not self._tape:
            raise RuntimeError("a compiled function cannot end a borrow that it did not begin")
        borrower = self._borrower
        if borrower.readers or (borrower.is_barred and not borrower.dropped):
            raise misuse("BORROWED", "the borrowed tensor is itself lent: end that borrow first")
        _hand_over(borrower.place, [], self._lender.place, [])
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drop()


# The default is immutable.
ambient: ContextVar[Ambient] = ContextVar(
    "danaus.tensors.ambient",
    default=Ambient(Stream("main"), None),  # noqa: B039
)


def get_active_stream() -> Stream:
    return ambient.get().stream


def place_for(handles: list[Handle]) -> Place | None:
    """An operation runs on the mesh of its tensors or, with none, on the active one."""
    stream, place = ambient.get()
    if not handles:
        return place
    theirs = handles[0].memory.place
    return theirs if in_backward() else theirs.on(stream)
