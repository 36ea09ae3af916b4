"""Turning each of torch's operators into an instruction, without waiting for any proc."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch.autograd.function import BackwardCFunction

from danaus.actor._pickling import dumps_whole
from danaus.tensors._errors import misuse
from danaus.tensors._kernels import Upload, fill
from danaus.tensors._places import (
    Handle,
    Memory,
    Place,
    check_place,
    claim_for_writing,
    entry,
    in_backward,
    issue,
    layout_of,
    tape,
)
from danaus.tensors._plans import NUMBERS, Plan, Traits, make_plan
from danaus.tensors._specs import Spec
from danaus.tensors._streams import ambient, place_for
from danaus.tensors._tensor import Tensor, local_tensor, new_handles, require_own, wrap

_aten = torch.ops.aten
_LIFTS = (_aten.lift_fresh.default, _aten.lift_fresh_copy.default)
_ITEM = _aten._local_scalar_dense.default
_UPLOAD = Upload().recipe()
_MAX_PLANS = 1 << 14
# Spreads the seeds of a recording, which are counted.
_SEED_STRIDE = 0x2545F4914F6CDD1D

# By id, since an operator's hash is written in Python. Its traits keep it alive.
_traits: dict[int, Traits] = {}
_plans: dict[tuple[Any, ...], Plan] = {}


class _Scan:
    """A call's tensors and varying numbers, and a key that holds all else about it."""

    __slots__ = ("generator", "key", "locals", "numbers", "tensors")

    def __init__(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = [traits, torch.get_default_dtype()]
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.locals: list[Any] = []
        self.generator: torch.Generator | None = None
        self._add(enumerate(args), traits.varying)
        if kwargs:
            self.key += kwargs
            self._add(kwargs.items(), traits.varying)

    def _add(self, arguments: Iterable[tuple[Any, Any]], varying: set[int | str]) -> None:
        key = self.key
        for name, value in arguments:
            kind = type(value)
            if kind is Tensor:
                self.tensors.append(value)
                key.append(value._handle.layout)
            elif kind in NUMBERS:
                if name in varying:
                    self.numbers.append(value)
                    key.append(kind)
                else:
                    key += (kind, value)
            elif isinstance(value, list | tuple):
                key += (list, len(value))
                self._add([(name, item) for item in value], varying)
            elif isinstance(value, torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
                self.locals.append(value)
            elif kind is torch.Generator:
                self.generator = value
                key.append(None)
            else:
                key.append(value)


def dispatch(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    traits = _traits.get(id(operator)) or _traits.setdefault(id(operator), Traits(operator))
    scan = _Scan(traits, args, kwargs)
    if not scan.tensors:
        return _without_tensors(traits, scan, args, kwargs)
    handles = [tensor._handle for tensor in scan.tensors]
    place = ambient.get().place
    for handle in handles:
        if handle.memory.place is not place or handle.memory.is_barred:
            place = place_for(handles)
            assert place is not None
            check_place(handles, place)
            break
    assert place is not None
    if scan.locals:
        return _with_local_scalars(traits, args, kwargs, place)
    if operator is _ITEM and (constant := _constant(handles[0])) is not None:
        return constant.item()
    return _run(traits, scan, args, kwargs, handles, place)


def _place_of_backward() -> Place | None:
    """Autograd gives no sign of where its zeros are for. That is where the nearest leaf is, short
    of a handwritten backward, which may lead to another mesh."""
    nodes = deque([torch._C._current_autograd_node()])
    seen = set(nodes)
    while nodes:
        node: Any = nodes.popleft()
        if isinstance(node, BackwardCFunction):
            if place := getattr(node, "result_place", None):
                return cast(Place, place)
        elif isinstance(getattr(node, "variable", None), Tensor):
            return cast(Place, node.variable._handle.memory.place)
        elif node is not None:
            children = [child for child, _ in node.next_functions if child not in seen]
            seen.update(children)
            nodes += children
    return None


def _without_tensors(traits: Traits, scan: _Scan, args: Any, kwargs: dict[str, Any]) -> Any:
    """A factory runs on the active mesh. What has only local tensors stays local.

    To refuse it would be worse: torch would make `local == 1` False, as for any TypeError.
    """
    operator, place, device = traits.operator, ambient.get().place, kwargs.get("device")
    if place is None or not traits.makes_tensors or (device and device.type == "meta"):
        return operator(*args, **kwargs)
    if in_backward():
        place = _place_of_backward() or place
    if operator in _LIFTS and not args[0].is_meta:
        return upload(args[0], place)
    if operator is _aten.empty_like.default and device and args[0].is_meta:
        # This is `Module.to_empty`.
        like = operator(*args, **kwargs | {"device": args[0].device})
        options = {"dtype": like.dtype, "device": device}
        return dispatch(_aten.empty_strided.default, (like.shape, like.stride()), options)
    if scan.locals:
        return operator(*args, **kwargs)
    return _run(traits, scan, args, kwargs, [], place)


def upload(local: torch.Tensor, place: Place) -> Tensor:
    copy = local.detach().clone()
    handle = Handle(layout_of(Spec.of(copy)), Memory(place))
    issue(entry(place, _UPLOAD, (), (handle,), dumps_whole(copy)))
    if copy.ndim == 0:
        handle.memory.constant = copy
    return wrap(handle)


def _with_local_scalars(traits: Traits, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    """A local scalar may be read beside distributed tensors, as it may beside a GPU's."""

    def lift(name: int | str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [lift(name, item) for item in value]
        if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            raise misuse(
                "LOCAL_TENSOR",
                f"{traits.operator} was given local memory: load files under no_mesh.activate()",
            )
        if isinstance(value, Tensor) or not isinstance(value, torch.Tensor):
            return value
        if value.ndim or value.requires_grad or not value.is_cpu or name in traits.written:
            raise local_tensor(value, traits.operator)
        return upload(value, place)

    lifted = {name: lift(name, value) for name, value in kwargs.items()}
    return dispatch(traits.operator, [lift(*each) for each in enumerate(args)], lifted)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """From the controller's generator, so that seeding or restoring that one rules the procs."""
    if (recording := tape.get()) is not None:
        return next(recording.seeds) * _SEED_STRIDE
    with torch._C._DisableTorchDispatch():
        device = generator.device if generator else "cpu"
        return int(torch.randint(1 << 62, (), generator=generator, device=device))


def _run(
    traits: Traits,
    scan: _Scan,
    args: Any,
    kwargs: dict[str, Any],
    handles: list[Handle],
    place: Place,
) -> Any:
    key, numbers = tuple(scan.key), scan.numbers
    plan = _plans.get(key)
    if plan is None:
        plan, is_general = make_plan(traits, args, kwargs, handles, numbers, place)
        if is_general:
            if len(_plans) >= _MAX_PLANS:
                _plans.clear()
            _plans[key] = plan
        elif not (plan.results or plan.writes):
            return plan.template[0]
    if traits.is_random:
        numbers = [*numbers, draw_seed(scan.generator)]
    if plan.sole is not None:
        handle = Handle(plan.sole, Memory(place))
        issue(entry(place, plan.recipe, handles, (handle,), numbers))
        return wrap(handle)

    tensors = scan.tensors
    for index in plan.reshaped:
        require_own(tensors[index], "change the shape of")
    if plan.writes:
        _write(plan, handles, numbers, traits.is_random)
    outputs = new_handles(plan.results, handles, place)
    issue(entry(place, plan.recipe, handles, outputs, numbers))
    for index, (layout, memory) in zip(plan.reshaped, plan.reshapes, strict=True):
        handles[index].layout = layout
        handles[index].move_to(handles[memory].memory if memory < len(handles) else Memory(place))
        tensors[index]._become(handles[index])
    # A view shares its base's version counter, which a tensor made for inference cannot have.
    is_ordinary = plan.has_views and torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if is_ordinary and _tracks(tensors[0]) else nullcontext():
        made = iter([wrap(handle) for handle in outputs])
    returned = (next(made) if index is None else tensors[index] for index in plan.returned)
    return fill(plan.template, returned, iter(()))[0]


def _tracks(tensor: Tensor) -> bool:
    return not tensor.is_inference()


def _constant(handle: Handle) -> torch.Tensor | None:
    constant, spec = handle.memory.constant, handle.layout.spec
    if constant is None or spec.shape or spec.dtype != constant.dtype or handle.layout.is_lazy:
        return None
    # A replay must not depend on what the value was when it was recorded.
    return constant if tape.get() is None else None


def _write(plan: Plan, handles: list[Handle], numbers: list[Any], is_random: bool) -> None:
    """Follows a write to constants here too, so that reading an optimizer's step need not wait."""
    follows = handles[0].memory.constant is not None and not (is_random or plan.reshaped)
    constants = [_constant(handle) for handle in handles] if follows else [None]
    claim_for_writing([handles[index].memory for index in plan.writes])
    if all(constant is not None for constant in constants):
        try:
            with torch.inference_mode():
                plan.call.apply(constants, numbers)
        except RuntimeError:
            return  # The procs will fail alike, and spoil the tensor.
        for index in plan.writes:
            handles[index].memory.constant = constants[index]
