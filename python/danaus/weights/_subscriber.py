"""Taking versions: each is read beside the model, and enters it only once it is known whole."""

import math
import pickle
import random
import time
from collections import deque

import torch

from danaus.errors import ClosedError, PeerError
from danaus.weights._catalog import Catalog, Release
from danaus.weights._layout import Flat, Layout, Weights, named_tensors
from danaus.weights._publisher import Handles

# A publisher that could not be reached is tried again after so long, if there is no other.
_RETRY_SECONDS = 1.0
_FAILURES_KEPT = 64


class Subscriber:
    """Loads published versions into a model, which must be of the same shapes, types and ties.

    It costs one more copy of the weights. A module's tensors change places with that copy, so a
    load moves each byte once.

    Args:
        weights: A module, or a mapping of tensors, which are always written in place.
        in_place: Copies into a module's tensors too, for code that keeps their addresses or
            strides, as CUDA graphs do.
        transfer_timeout: Seconds after which another publisher is tried.
    """

    def __init__(
        self,
        catalog: Catalog,
        weights: Weights,
        *,
        in_place: bool = False,
        transfer_timeout: float = 60.0,
    ) -> None:
        if not 0 < transfer_timeout < math.inf:
            raise ValueError(f"transfer_timeout must be finite and above 0, not {transfer_timeout}")
        self._shelf, self._transfer_timeout = catalog._shelf, transfer_timeout
        self._weights = weights
        tensors = named_tensors(weights)
        self._layout = Layout.of(tensors)
        self._spare = Flat(self._layout, tensors)
        self._in_use: Flat | None = None
        self._swaps = isinstance(weights, torch.nn.Module) and not in_place
        self._version: int | None = None
        # Publishers that are tried last.
        self._failed: deque[str] = deque(maxlen=_FAILURES_KEPT)
        self._random = random.Random()

    @property
    def version(self) -> int | None:
        """What the model holds; None before the first load."""
        return self._version

    def load(self, version: int | None = None, *, timeout: float | None = None) -> int:
        """Loads `version`, or the oldest later one if that is gone, and says which it was.

        It waits until there is one. With None, it takes the newest, and waits only if the model
        holds none yet. A version that the model holds is not read again. After an error, the
        model is as it was. Nothing may use the model during the call.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more, not {timeout}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        seen, patience, obstacle = -1, 0.0, "none has been published"
        while version is None or version != self._version:
            added, releases = self._shelf.releases.call_one(seen, patience).get()
            for release in self._candidates(releases, version):
                if release.version == self._version:
                    return release.version
                try:
                    self._read(release, deadline)
                except (ClosedError, PeerError, TimeoutError) as error:
                    obstacle = f"version {release.version} could not be read: {error}"
                else:
                    self._install()
                    self._version = release.version
                    return release.version
            if version is None and self._version is not None and added == seen:
                return self._version
            if (left := deadline - time.monotonic()) <= 0:
                wanted = "weights" if version is None else f"weights of version {version} or later"
                raise TimeoutError(f"no {wanted} came within {timeout:g} s: {obstacle}")
            waits = version is not None or self._version is None
            seen, patience = added, min(left, _RETRY_SECONDS) if waits else 0.0
        return version

    def _candidates(self, releases: list[Release], version: int | None) -> list[Release]:
        """The best first. Readers spread themselves over the publishers of a version."""
        oldest, sign = (self._version, -1) if version is None else (version, 1)
        fit = [r for r in releases if oldest is None or r.version >= oldest]
        self._random.shuffle(fit)
        return sorted(fit, key=lambda r: (sign * r.version, r.publisher in self._failed))

    def _read(self, release: Release, deadline: float) -> None:
        handles: Handles = pickle.loads(release.handles)
        self._layout.check(handles.layout, f"version {release.version} does not fit")
        timeout = min(self._transfer_timeout, max(deadline - time.monotonic(), _RETRY_SECONDS))
        stamp = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._spare.settle()
        try:
            handles.weights.read_into(self._spare.bytes, timeout=timeout).get()
            handles.stamp.read_into(stamp, timeout=timeout).get()
        except (PeerError, TimeoutError):
            self._failed.append(release.publisher)
            raise
        except KeyboardInterrupt:
            # The transfer goes on, and must not write into a later version.
            self._spare = Flat(self._layout, named_tensors(self._weights))
            raise
        if stamp.item() != release.stamp:
            raise ClosedError("its publisher has replaced it")

    def _install(self) -> None:
        tensors, flat = named_tensors(self._weights), self._spare
        Layout.of(tensors).check(self._layout, "the layout has changed")
        pairs = list(zip(self._layout.entries, flat.views, strict=True))
        if self._swaps and all(tensor.device == flat.device for tensor in tensors.values()):
            self._spare, self._in_use = self._in_use or Flat(self._layout, tensors), flat
            for entry, view in pairs:
                for name in entry.names:
                    tensors[name].data = view
        else:
            with torch.no_grad():
                for entry, view in pairs:
                    tensors[entry.names[0]].copy_(view)
