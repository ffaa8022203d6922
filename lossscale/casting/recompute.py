"""Running steps so that the backward pass keeps half-precision tensors and recomputes the float32 ones."""

import collections
from collections.abc import Sequence
from typing import Any

import jax

from lossscale.casting.steps import Step, Value, run_in_order


def run_with_recomputation(steps: Sequence[Step], results: Sequence[Value]) -> None:
    """Delays each cheap step until a costly one needs it, then runs those together in a checkpoint."""
    uses = collections.Counter([*results, *(value for step in steps for value in step.inputs)])
    waiting = {step: order for order, step in enumerate(steps) if step.cheap}

    def supply(value: Value) -> None:
        group, unvisited = {}, [value]
        while unvisited:
            step = unvisited.pop().producer
            if step in waiting:
                group[step] = waiting.pop(step)
                unvisited.extend(step.inputs)
        if group:
            _run_group(sorted(group, key=group.__getitem__), uses)

    for step in steps:
        if not step.cheap:
            for value in step.inputs:
                supply(value)
            run_in_order([step])
    for value in results:
        supply(value)


def _run_group(group: Sequence[Step], uses: collections.Counter[Value]) -> None:
    made = dict.fromkeys(value for step in group for value in step.outputs)
    used = collections.Counter(value for step in group for value in step.inputs)
    inputs = [value for value in used if value not in made and not value.is_constant]
    outputs = [value for value in made if uses[value] > used[value]]
    if all(step.linear for step in group) or not any(value.is_narrowed for value in (*inputs, *outputs)):
        run_in_order(group)
        return

    def run(*arrays: Any) -> list[Any]:
        known = dict(zip(inputs, arrays, strict=True))
        for step in group:
            known.update(zip(step.outputs, step.run([known.get(x, x.array) for x in step.inputs]), strict=True))
        return [known[value] for value in outputs]

    # Without prevent_cse XLA would merge the recomputation back into the forward pass.
    arrays = jax.checkpoint(run, prevent_cse=True)(*(value.array for value in inputs))
    for value, array in zip(outputs, arrays, strict=True):
        value.array = array
