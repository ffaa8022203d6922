"""Replaying the body of a `shard_map`, whose values exist only inside it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Observation(NamedTuple):
    """The arguments of one call of an observer, kept until the `shard_map` has run and the array is concrete.

    Attributes:
        constant: The array, if it was concrete already. Otherwise it is among the `shard_map`'s results.
        operands: The positions of the operands' notes: first the inputs, then one for each observation.
    """

    site: Any
    dtype: Any
    constant: Any
    operands: Sequence[int]


# Takes an observer and the inputs with their notes, and gives the results with theirs.
Body = Callable[[Callable[..., Any], list[tuple[Any, Any]]], Sequence[tuple[Any, Any]]]


def replay_shard_map(
    equation: Any, inputs: Sequence[tuple[Any, Any]], body: Body, observe: Callable[..., Any] | None
) -> list[tuple[Any, Any]]:
    """Runs the body once with every intermediate array as an extra result, and then observes those arrays."""
    observations: list[Observation] = []
    result_notes: list[int] = []

    def traced_body(*shards: Any) -> tuple[tuple[Any, ...], dict[int, Any]]:
        values = {}

        def put_off(site: Any, dtype: Any, array: Any, operands: Sequence[int]) -> int:
            position, is_traced = len(inputs) + len(observations), isinstance(array, jax.core.Tracer)
            if observe and is_traced and dtype is not None and jnp.issubdtype(dtype, jnp.number):
                values[position] = array[None]
            observations.append(Observation(site, dtype, None if is_traced else array, operands))
            return position

        results = body(put_off, [(shard, position) for position, shard in enumerate(shards)])
        result_notes.extend(note for _, note in results)
        return tuple(array for array, _ in results), values

    params = equation.params
    axes = tuple(axis for axis in params["mesh"].axis_names if axis in params["newly_manual_axes"])
    mapped = jax.shard_map(
        traced_body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), jax.P(axes)),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    is_nested = any(isinstance(array, jax.core.Tracer) for array, _ in inputs)
    compiled = mapped if is_nested else jax.jit(mapped, compiler_options={"xla_allow_excess_precision": False})
    arrays, values = compiled(*(array for array, _ in inputs))
    notes = [note for _, note in inputs]
    for site, dtype, constant, operands in observations:
        array = values.pop(len(notes), constant)
        notes.append(observe and observe(site, None if array is None else dtype, array, [notes[i] for i in operands]))
    return [(array, notes[position]) for array, position in zip(arrays, result_notes, strict=True)]
