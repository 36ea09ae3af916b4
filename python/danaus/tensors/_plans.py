"""What an operator will give, worked out on fake tensors once for each kind of call."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch._subclasses import fake_tensor

from danaus.actor._pickling import dumps_whole
from danaus.tensors._kernels import Call, Effects, Hole, Operator, Origin, TryOperator
from danaus.tensors._places import Handle, Place, question, refuse_on_tape
from danaus.tensors._specs import Result
from danaus.tensors._tensor import Tensor, interned

NUMBERS = frozenset((bool, int, float, complex))

# The only operators whose shapes follow from the value of a Scalar.
_COUNTING = ("aten::arange", "aten::range")
# Their schemas do not say that they update the running statistics.
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")
_FOLLOWS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def _origin_of(operator: OpOverload) -> Origin:
    definition = OPDEFS.get(operator._schema.name)
    if definition is None:
        return None
    function = definition._init_fn
    module: str = function.__module__
    if module != "__main__" and module in sys.modules and "<locals>" not in function.__qualname__:
        return module
    try:
        return dumps_whole(function)
    except Exception:
        return None  # The procs may have registered it for themselves.


class Traits:
    """What an operator's schema says. Arguments are listed both by position and by name."""

    def __init__(self, operator: OpOverload) -> None:
        schema = operator._schema
        self.operator = operator
        self.origin = _origin_of(operator)
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.makes_tensors = any("Tensor" in str(each.type) for each in schema.returns)
        self.takes_dtype = any(
            each.name == "dtype" and each.kwarg_only for each in schema.arguments
        )
        # Those whose numbers, such as a learning rate, affect only the data.
        self.varying: set[int | str] = set()
        self.written: set[int | str] = set()
        may_vary = operator.namespace == "aten" and schema.name not in _COUNTING
        for position, argument in enumerate(schema.arguments):
            names, kind = (position, argument.name), str(argument.type)
            if may_vary and ("number" in kind or "Tensor" in kind):
                self.varying.update(names)
            if argument.alias_info is not None and argument.alias_info.is_write:
                self.written.update(names)

    def written_in(self, args: Sequence[Any]) -> set[int | str]:
        is_training = self.operator._schema.name in _BATCH_NORMS and args[5]
        return {3, 4} if is_training else self.written


class Plan:
    def __init__(
        self, call: Call, writes: tuple[int, ...], effects: Effects, random_on: torch.device | None
    ) -> None:
        self.call = call
        self.writes = writes
        self.template = effects.template
        self.returned = [each if isinstance(each, int) else None for _, each in effects.returned]
        made = [(at, each) for at, each in effects.returned if isinstance(each, Result)]
        self.results = interned([result for _, result in made])
        self.reshaped = [index for index, _ in effects.reshaped]
        self.reshapes = interned([result for _, result in effects.reshaped])
        inputs = _count_tensors(call.template)
        outputs = [(at, spec if memory >= inputs else None) for at, (spec, memory) in made]
        self.has_views = any(spec is None for _, spec in outputs)
        self.recipe = Operator(call, outputs, random_on, torch.get_default_dtype(), writes).recipe()
        is_simple = self.template == [Hole.TENSOR] and made and not (writes or self.has_views)
        # The layout of its result, if all it does is to make one new tensor.
        self.sole = self.results[0][0] if is_simple else None


def _count_tensors(template: Any) -> int:
    if isinstance(template, list):
        return sum(map(_count_tensors, template))
    return int(template is Hole.TENSOR)


def _with_holes(value: Any, varies: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_with_holes(item, varies) for item in value]
    if isinstance(value, Tensor):
        return Hole.TENSOR
    if isinstance(value, torch.Generator):
        return None
    return Hole.NUMBER if varies and type(value) in NUMBERS else value


def _call_of(traits: Traits, args: Any, kwargs: dict[str, Any]) -> tuple[Call, tuple[int, ...]]:
    """Also gives the indices of the tensors that are written to."""
    template: list[Any] = []
    writes: list[int] = []
    written = traits.written_in(args)
    for name, value in [*enumerate(args), *kwargs.items()]:
        first = _count_tensors(template)
        template.append(_with_holes(value, name in traits.varying))
        if name in written:
            writes += range(first, _count_tensors(template))
    return Call(str(traits.operator), template, tuple(kwargs), traits.origin), tuple(writes)


class _Faking(threading.local):
    mode: fake_tensor.FakeTensorMode | None = None
    is_on = False


_faking = _Faking()
# Torch logs each error of a fake before raising it, and here those are the user's to see once.
logging.getLogger(fake_tensor.__name__).addFilter(lambda record: not _faking.is_on)


@contextmanager
def fakes(handles: Sequence[Handle]) -> Iterator[list[torch.Tensor]]:
    """Gives a fake for each tensor. Within it, torch makes only fakes."""
    if _faking.mode is None:
        _faking.mode = fake_tensor.FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True
        )
        # Its cache has no bound, and would only repeat ours.
        _faking.mode.cache_enabled = False
    was_on, _faking.is_on = _faking.is_on, True
    try:
        with torch.inference_mode(False), torch.no_grad(), _faking.mode:
            yield [handle.layout.spec.zeros() for handle in handles]
    finally:
        _faking.is_on = was_on


def _try_on_procs(
    call: Call, writes: tuple[int, ...], handles: list[Handle], numbers: list[Any], place: Place
) -> Effects:
    refuse_on_tape(f"run {call.name}, whose result is known only to the procs")
    asked = question(TryOperator(call, writes).recipe(), handles, numbers)
    answers, error = place.engine.ask(place, asked, call.name, list)._wait()
    if error:
        raise error
    first: Effects = answers[0]
    for rank, other in enumerate(answers):
        # By their text, since a NaN does not equal itself.
        if repr(other) != repr(first):
            raise RuntimeError(
                f"{call.name} gives {_summary(first)} on rank 0, but {_summary(other)} on rank "
                f"{rank}. Use inspect for one rank's value, or reduce the tensor first"
            )
    return first


def _summary(effects: Effects) -> str:
    specs = [str(each.spec) for _, each in effects.returned if isinstance(each, Result)]
    return ", ".join(specs) or repr(effects.template[0])


def make_plan(
    traits: Traits,
    args: Any,
    kwargs: dict[str, Any],
    handles: list[Handle],
    numbers: list[Any],
    place: Place,
) -> tuple[Plan, bool]:
    """Also says whether the plan holds for other data."""
    call, writes = _call_of(traits, args, kwargs)
    try:
        with fakes(handles) as inputs:
            effects, is_general = call.observe(inputs, numbers), True
    except (*_FOLLOWS_DATA, fake_tensor.UnsupportedOperatorException):
        effects, is_general = _try_on_procs(call, writes, handles, numbers, place), False
    specs = [each.spec for _, each in effects.returned if isinstance(each, Result)]
    if traits.takes_dtype and specs and not handles:
        # The procs' default may differ from the controller's.
        call, writes = _call_of(traits, args, kwargs | {"dtype": specs[0].dtype})
    specs += [handle.layout.spec for handle in handles]
    return Plan(call, writes, effects, specs[0].device if traits.is_random else None), is_general
