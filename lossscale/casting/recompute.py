"""Running steps so that the backward pass keeps half-precision tensors and recomputes the float32 ones."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from lossscale import _jaxprs
from lossscale.casting.steps import Step, Value, run_in_order


def run_with_recomputation(steps: Sequence[Step], results: Sequence[Value], *, share: bool) -> None:
    """Delays each cheap step until a costly one needs it, then runs those together in a checkpoint.

    With `share`, equal checkpoints are traced once, and all carry the source lines of the first.
    """
    scheduler = _Scheduler(steps, results, share)
    for step in steps:
        if not step.cheap:
            scheduler.supply(step.inputs)
            run_in_order([step])
    scheduler.supply(results)


class _Scheduler:
    def __init__(self, steps: Sequence[Step], results: Sequence[Value], share: bool) -> None:
        self.share = share
        self.uses = collections.Counter([*results, *(value for step in steps for value in step.inputs)])
        self.waiting = {step: order for order, step in enumerate(steps) if step.cheap}
        self.checkpoints: dict[Hashable, Callable[..., list[Any]]] = {}

    def supply(self, values: Iterable[Value]) -> None:
        for value in values:
            # A sum that others need too, such as a residual stream, is kept once rather than as its terms.
            for shared in self._exports(self._needed_for(value)):
                if all(step.linear for step in self._needed_for(shared)):
                    self._run(self._needed_for(shared))
            self._run(self._needed_for(value))

    def _needed_for(self, value: Value) -> list[Step]:
        found, unvisited = set(), [value]
        while unvisited:
            step = unvisited.pop().producer
            if step in self.waiting and step not in found:
                found.add(step)
                unvisited.extend(step.inputs)
        return sorted(found, key=self.waiting.__getitem__)

    def _exports(self, group: Sequence[Step]) -> list[Value]:
        used_inside = collections.Counter(value for step in group for value in step.inputs)
        return [value for step in group for value in step.outputs if self.uses[value] > used_inside[value]]

    def _run(self, group: Sequence[Step]) -> None:
        outside = (value for step in group for value in step.inputs if value.producer not in self.waiting)
        inputs, outputs = [value for value in dict.fromkeys(outside) if not value.is_constant], self._exports(group)
        for step in group:
            del self.waiting[step]
        if all(step.linear for step in group) or not any(value.is_narrowed for value in (*inputs, *outputs)):
            run_in_order(group)
            return
        common = _shared_scopes(group)

        def run(*arrays: Any) -> list[Any]:
            known = dict(zip(inputs, arrays, strict=True))
            for step in group:
                results = step.run([known.get(value, value.array) for value in step.inputs], common)
                known.update(zip(step.outputs, results, strict=True))
            return [known[value] for value in outputs]

        # Repeated layers share one function, so JAX traces and differentiates it once. Without prevent_cse
        # XLA would merge the recomputation back into the forward pass.
        key = _structure(group, inputs, outputs, common) if self.share else group[0]
        checkpoint = self.checkpoints.setdefault(key, jax.checkpoint(run, prevent_cse=True))
        with _jaxprs.source_context(group[-1].source, slice(common)):
            arrays = checkpoint(*(value.array for value in inputs))
        for value, array in zip(outputs, arrays, strict=True):
            value.array = array


def _shared_scopes(group: Sequence[Step]) -> int:
    """How many outer scopes all steps have in common."""
    levels = list(zip(*(step.source.name_stack.stack for step in group), strict=False))
    return next((depth for depth, level in enumerate(levels) if level.count(level[0]) < len(level)), len(levels))


def _structure(group: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value], common: int) -> Hashable:
    """Equal for groups that compute the same function of their inputs, under the same inner scopes."""
    numbers = {value: i for i, value in enumerate([*inputs, *(x for step in group for x in step.outputs)])}

    def name(value: Value) -> Hashable:
        return numbers[value] if value in numbers else (value.dtype, np.asarray(value.array).tobytes())

    steps = [(step.key, step.source.name_stack.stack[common:], *map(name, step.inputs)) for step in group]
    return (*steps, tuple(map(name, outputs)))
