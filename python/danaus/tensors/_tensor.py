"""The controller's stand-in for a tensor on each proc of a mesh."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from danaus.actor import ProcMesh
from danaus.actor._escort import NeedsEscort
from danaus.tensors._errors import latest, misuse
from danaus.tensors._places import Handle, Layout, Memory, Place, layout_of, tape
from danaus.tensors._specs import Result
from danaus.tensors._streams import Stream

if TYPE_CHECKING:
    from danaus.tensors._moves import MeshSlice

_torch_data: Any = vars(torch._C.TensorBase)["data"]
_make_wrapper = torch.Tensor._make_wrapper_subclass


class Tensor(torch.Tensor):
    """A tensor on each proc of a mesh. It has a shape, a dtype and a device here, but no data."""

    _handle: Handle

    def __new__(cls, *args: Any, **kwargs: Any) -> Tensor:
        raise TypeError("distributed tensors are made by torch, within `procs.activate()`")

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from danaus.tensors._activation import call_beside_tensors

        return call_beside_tensors(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from danaus.tensors._dispatch import dispatch

        return dispatch(func, args, kwargs or {})

    @property
    def mesh(self) -> ProcMesh:
        return self._handle.memory.place.mesh

    @property
    def stream(self) -> Stream:
        return self._handle.memory.place.stream

    @property
    def dropped(self) -> bool:
        return self._handle.memory.dropped is not None

    # Torch does not dispatch an assignment to `data`, which `Module.to` makes.
    @property
    def data(self) -> torch.Tensor:
        view: torch.Tensor = _torch_data.__get__(self)
        return view

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        ours, given = self._handle, distributed(value, "data")._handle
        if given.memory is not ours.memory or given.layout is not ours.layout:
            require_own(self, "assign to the data of")
            self._become(distributed(value.detach(), "data")._handle)

    def _become(self, handle: Handle) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            _torch_data.__set__(self, wrap(handle))
        self._handle = handle

    def reduce(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: ProcMesh | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Combines the tensors of the procs that differ only in `dims`.

        `reduction` is sum, avg, product, min, max, band, bor or bxor, or stack, which gathers them
        along a new first axis. With `scatter`, each proc gets only its own index of axis 0.
        """
        from danaus.tensors._moves import reduce_tensor

        return reduce_tensor(self, dims, reduction, scatter, mesh, out)

    def reduce_(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: ProcMesh | None = None,
    ) -> Tensor:
        """As `reduce`, in place."""
        return self.reduce(dims, reduction, scatter, mesh, out=self)

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Tensor:
        """Copies to other procs of the same spawn, broadcasting along dimensions that are new."""
        return self.slice_mesh().to_mesh(mesh, stream)

    def slice_mesh(self, /, **dims: int | slice) -> MeshSlice:
        """Selects the procs that a following `to_mesh` copies from."""
        from danaus.tensors._moves import MeshSlice

        return MeshSlice(self, self.mesh.slice(**dims))

    def drop(self) -> None:
        """Frees the memory now, though this tensor or its views are still referred to."""
        memory = self._handle.memory
        if memory.dropped:
            return
        if memory.readers or memory.is_barred:
            raise misuse("BORROWED", "the tensor cannot be dropped while a stream borrows it")
        if (recording := tape.get()) is not None and not memory.numbers <= recording.made.keys():
            raise RuntimeError("a compiled function cannot drop a tensor that it did not make")
        memory.drop("has been dropped")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Tensor({self._handle.layout.spec}, mesh={self.mesh}, stream={self.stream})"

    def __format__(self, spec: str) -> str:
        """With a format, as in f"{loss:.3f}", a scalar waits for its value as `item` does."""
        return (
            format(self.item(), spec) if spec and not self.ndim else object.__format__(self, spec)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of autograd's graph can be copied: detach it first")
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        attributes = {name: value for name, value in vars(self).items() if name != "_handle"}
        vars(twin).update(copy.deepcopy(attributes, memo))
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise NeedsEscort(
            "a distributed tensor can only be an argument for actors on its own procs: "
            "fetch it with fetch_shard or inspect"
        )

    def _has_no_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a distributed tensor's data is on its procs: fetch it with inspect")

    numpy = tolist = __array__ = __dlpack__ = _has_no_data


def _naming_misuse(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Torch's infix operators turn a TypeError into NotImplemented, which would lose its text."""

    def apply(self: Tensor, other: Any) -> Any:
        result = operator(self, other)
        if result is NotImplemented:
            latest.misuse = None
            result = operator(self, other)
            if latest.misuse:
                raise TypeError(latest.misuse)
        return result

    return apply


_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_INFIX = [side + name for name in _ARITHMETIC.split() for side in ("", "r", "i")]
for _name in (f"__{name}__" for name in (*_INFIX, "eq", "ne", "lt", "le", "gt", "ge")):
    if hasattr(torch.Tensor, _name):
        setattr(Tensor, _name, _naming_misuse(getattr(torch.Tensor, _name)))


def wrap(handle: Handle) -> Tensor:
    layout = handle.layout
    shape, strides, offset, dtype, device, _, conjugate, negative = layout.spec
    tensor: Tensor = _make_wrapper(
        Tensor, shape, strides, offset, None, dtype, torch.strided, device
    )
    tensor._handle = handle
    if layout.is_lazy:
        torch._C._set_conj(tensor, conjugate)
        torch._C._set_neg(tensor, negative)
    return tensor


def distributed(value: object, user: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, torch.Tensor):
        raise local_tensor(value, user)
    raise TypeError(f"{user} needs a distributed tensor, not {type(value).__name__}")


def local_tensor(tensor: torch.Tensor, user: object) -> TypeError:
    return misuse(
        "LOCAL_TENSOR",
        f"{user} was given a local tensor of shape {list(tensor.shape)}: make it within "
        "procs.activate(), or upload its data there with torch.from_numpy",
    )


def require_own(tensor: Tensor, action: str) -> None:
    if (recording := tape.get()) is not None:
        recording.require_own(tensor._handle, action)


def refuse_gradients(tensors: Sequence[Tensor], user: str) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise misuse(
            "REQUIRES_GRAD",
            f"{user} has no gradient: detach the tensor, or write a backward with grad_function",
        )


def new_handles(
    results: Sequence[tuple[Layout, int]], inputs: Sequence[Handle], place: Place
) -> list[Handle]:
    """Each result has the number of its memory, as in `Result`."""
    fresh: dict[int, Memory] = {}
    handles = []
    for layout, index in results:
        if index < len(inputs):
            memory = inputs[index].memory
        else:
            memory = fresh.get(index) or fresh.setdefault(index, Memory(place))
        handles.append(Handle(layout, memory))
    return handles


def interned(results: Sequence[Result]) -> list[tuple[Layout, int]]:
    return [(layout_of(spec), memory) for spec, memory in results]
