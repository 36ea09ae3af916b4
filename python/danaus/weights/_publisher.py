"""Offering versions.

A version is copied into the oldest of a few slots, which stay registered. A slot's stamp is cleared
before its bytes change, and a reader checks the stamp after it has read them. So the publisher
takes no lock, and a reader that is slow, frozen or dead costs it nothing.
"""

import operator
import pickle
import secrets
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch

from danaus.errors import ClosedError
from danaus.rdma import RDMABuffer
from danaus.weights._catalog import Catalog, Release
from danaus.weights._layout import Flat, Layout, Weights, named_tensors


class Handles(NamedTuple):
    layout: Layout
    weights: RDMABuffer
    stamp: RDMABuffer


class _Slot:
    def __init__(self, layout: Layout, tensors: Mapping[str, torch.Tensor]) -> None:
        self.flat = Flat(layout, tensors)
        with torch.inference_mode(False):
            self.stamp = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.handles = Handles(layout, RDMABuffer(self.flat.bytes), RDMABuffer(self.stamp))
        self.version: int | None = None


class Publisher:
    """Offers the last `keep` versions of a model, each in a copy of its own.

    Replicas may all publish to one catalog, so that readers can do without any of them. Equal
    versions must then be equal weights.

    Args:
        weights: A module, or a mapping of tensors. It is read anew at each `publish`.
        dtype: What floating-point tensors are published as.
    """

    def __init__(
        self, catalog: Catalog, weights: Weights, *, keep: int = 2, dtype: torch.dtype | None = None
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}")
        if dtype and not dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, not {dtype}")
        self._shelf, self._weights, self._dtype = catalog._shelf, weights, dtype
        tensors = named_tensors(weights)
        self._layout = Layout.of(tensors, dtype)
        self._slots = deque(_Slot(self._layout, tensors) for _ in range(keep))
        self._name = secrets.token_hex(8)

    def publish(self, version: int) -> None:
        """Copies the weights as they are now, in place of the oldest version. Versions must rise.

        On return, readers can find it, and the model is free to change.
        """
        version = operator.index(version)
        if not self._slots:
            raise ClosedError("this publisher is closed")
        if (last := self._slots[-1].version) is not None and version <= last:
            raise ValueError(f"version {version} cannot follow version {last}")
        tensors = named_tensors(self._weights)
        Layout.of(tensors, self._dtype).check(self._layout, "the layout has changed")
        slot, replaced = self._slots[0], self._slots[0].version
        slot.stamp.zero_()
        with torch.no_grad():
            for view, entry in zip(slot.flat.views, self._layout.entries, strict=True):
                view.copy_(tensors[entry.names[0]])
        slot.flat.settle()
        stamp = secrets.randbits(62) + 1
        slot.stamp.fill_(stamp)
        slot.version = version
        self._slots.rotate(-1)
        release = Release(version, self._name, stamp, pickle.dumps(slot.handles))
        self._shelf.add.call_one(release, replaced).get()

    def close(self) -> None:
        """Withdraws this publisher's versions, and frees their memory."""
        slots, self._slots = self._slots, deque()
        for slot in slots:
            slot.handles.weights.drop().get()
            slot.handles.stamp.drop().get()
        if slots:
            # A catalog that has ended lists nothing anyway.
            self._shelf.withdraw.call_one(self._name).exception()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
