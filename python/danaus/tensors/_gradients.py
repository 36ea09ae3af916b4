"""Running backward a little at a time, and writing a backward by hand."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import zip_longest
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils._pytree import tree_flatten, tree_unflatten

from danaus.tensors._activation import working_at
from danaus.tensors._tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

Source = torch.Tensor | GradientEdge
# One of a node's inputs, which is the gradient of one output of its forward operation.
_Slot = tuple[Node, int]


class _Halt(Exception):
    """Stops autograd after one node."""


def _beside(tensor: torch.Tensor) -> AbstractContextManager[None]:
    return working_at(tensor._handle.memory.place) if isinstance(tensor, Tensor) else nullcontext()


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, torch.Tensor | GradientEdge) else list(values)


def _edge_of(source: Source) -> GradientEdge:
    if isinstance(source, GradientEdge):
        return source
    if not source.requires_grad:
        raise RuntimeError("grad_generator was given a tensor that does not require a gradient")
    with _beside(source):
        return get_gradient_edge(source)


class _Backward:
    """The part of a graph that leads from the roots to the targets."""

    def __init__(self, roots: list[GradientEdge], targets: list[GradientEdge]) -> None:
        # Edges own the graph, which the nodes of a `torch.autograd.Function` do not.
        self._owners = (roots, targets)
        self._gradients: dict[Node, dict[int, torch.Tensor]] = defaultdict(dict)
        # For each node, the outputs of others that it has yet to get.
        self._awaited: dict[Node, list[_Slot]] = defaultdict(list)
        # For each node, how many of its outputs, or of the targets in it, are still to come.
        self._uses: dict[Node, int] = defaultdict(int)
        stack = list({edge.node: None for edge in roots})
        seen = set(stack)
        while stack:
            node = stack.pop()
            for output, (child, _) in enumerate(node.next_functions):
                if child is not None:
                    self._awaited[child].append((node, output))
                    if child not in seen:
                        seen.add(child)
                        stack.append(child)
        for node in self._ancestry([edge.node for edge in targets]):
            for parent, _ in self._awaited[node]:
                self._uses[parent] += 1
        for edge in targets:
            self._uses[edge.node] += 1

    def _ancestry(self, nodes: list[Node]) -> list[Node]:
        """These and all that they still wait for."""
        found = dict.fromkeys(nodes)
        stack = list(found)
        while stack:
            for parent, _ in self._awaited[stack.pop()]:
                if parent not in found:
                    found[parent] = None
                    stack.append(parent)
        return list(found)

    def add(self, slot: _Slot, gradient: torch.Tensor | None) -> None:
        held = self._gradients[slot[0]]
        if gradient is not None:
            with _beside(gradient), torch.no_grad():
                held[slot[1]] = held[slot[1]] + gradient if slot[1] in held else gradient

    def gradient(self, target: GradientEdge) -> torch.Tensor | None:
        wanted: dict[Node, list[int]] = defaultdict(list)
        waits = {node: self._awaited[node] for node in self._ancestry([target.node])}
        for node, slots in waits.items():
            self._awaited[node] = []
            for parent, output in slots:
                wanted[parent].append(output)
        missing = {node: len(slots) for node, slots in waits.items()}
        ready = [node for node, count in missing.items() if not count]
        while ready:
            # The latest first, as autograd does.
            ready.sort(key=lambda node: node._sequence_nr())
            node = ready.pop()
            for child in self._run(node, wanted[node]):
                missing[child] -= 1
                if not missing[child]:
                    ready.append(child)
        gradient = self._gradients[target.node].get(target.output_nr)
        self._used(target.node, 1)
        if gradient is None:
            return None
        # This computes nothing, but runs the target's hooks.
        with _beside(gradient):
            return torch.autograd.grad([target], [target], [gradient], retain_graph=True)[0]

    def _used(self, node: Node, count: int) -> None:
        self._uses[node] -= count
        if not self._uses[node]:
            self._gradients.pop(node, None)

    def _run(self, node: Node, outputs: list[int]) -> list[Node]:
        """Has autograd compute some outputs of one node, and gives the nodes that they go to."""
        edges = node.next_functions
        slots: list[Any] = [edges[output] for output in outputs]
        given = self._gradients[node]
        if given and outputs:
            computed: list[torch.Tensor | None] = []

            def halt(results: Sequence[torch.Tensor | None], _: Any) -> None:
                computed.extend(results)
                raise _Halt

            with node.register_hook(halt), suppress(_Halt), _beside(next(iter(given.values()))):
                torch.autograd.grad(
                    [GradientEdge(node, index) for index in given],
                    [GradientEdge(*slot) for slot in dict.fromkeys(slots)],
                    list(given.values()),
                    retain_graph=True,
                    allow_unused=True,
                )
            for output, slot in zip(outputs, slots, strict=True):
                self.add(slot, computed[output])
            computed.clear()
        self._used(node, len(outputs))
        return [child for child, _ in slots]


def grad_generator(
    roots: Source | Sequence[Source] = (),
    with_respect_to: Source | Sequence[Source] = (),
    grad_roots: torch.Tensor | Sequence[torch.Tensor | None] = (),
) -> Iterator[torch.Tensor | None]:
    """Gives the gradient of `roots` for each of `with_respect_to`, computing only what it needs.

    It is None for a tensor that the roots do not depend on. A root with no entry in `grad_roots`
    gets ones. No `.grad` is written, and the graph lasts as long as the roots do.
    """
    sources, seeds = _listed(roots), _listed(grad_roots)
    if len(seeds) > len(sources):
        raise ValueError(f"there are {len(seeds)} grad_roots for {len(sources)} roots")
    edges, targets = list(map(_edge_of, sources)), list(map(_edge_of, _listed(with_respect_to)))
    backward = _Backward(edges, targets)
    for source, edge, seed in zip_longest(sources, edges, seeds):
        if seed is None:
            if isinstance(source, GradientEdge):
                raise ValueError("a root that is a GradientEdge needs an entry in grad_roots")
            with _beside(source):
                seed = torch.ones_like(source)
        backward.add((edge.node, edge.output_nr), seed)
    return (backward.gradient(target) for target in targets)


class _Handwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *args: Any) -> Any:
        leaves, ctx.backward_function = run(*args)
        places = (leaf._handle.memory.place for leaf in leaves if isinstance(leaf, Tensor))
        ctx.result_place = next(places, None)
        return tuple(leaves)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        results = ctx.backward_function(*gradients)
        return None, *(results if isinstance(results, tuple | list) else (results,))


def grad_function(fn: Callable[P, tuple[R, Callable[..., Any]]]) -> Callable[P, R]:
    """Decorates a function that returns its result and its own backward.

    The backward takes a gradient for each leaf of the result, and returns one, or None, for each
    positional argument. Neither is traced, so both may use `reduce` and `to_mesh`.
    """

    @functools.wraps(fn)
    def differentiable(*args: P.args, **kwargs: P.kwargs) -> R:
        structures = []

        def run(*given: Any) -> tuple[list[Any], Callable[..., Any]]:
            result, backward = fn(*given, **kwargs)
            leaves, structure = tree_flatten(result)
            structures.append(structure)
            return leaves, backward

        leaves = _Handwritten.apply(run, *args)  # type: ignore[no-untyped-call]
        result: R = tree_unflatten(leaves, structures[0])
        return result

    return differentiable
