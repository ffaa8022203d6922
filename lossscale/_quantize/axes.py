"""Which axes of a matmul's operands and result correspond, so that a scale can move from one to another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from lossscale._jax import meshes

LEFT, RIGHT, RESULT = range(3)


class Axis(NamedTuple):
    """The name of an axis. Axes of the same name in two arrays have the same index.

    Attributes:
        role: "left" or "right" for an axis of one operand and the result, "batch" for one of all three, "sum" for a
            contracted one, "group" for a ragged dot's experts, "mapped" for one of `vmap`, and "other".
    """

    role: str
    number: int = 0


Axes = tuple[Axis, ...]


def axes_of(equation: Any) -> tuple[Axes, ...]:
    """The names of the axes of the left operand, the right one and the result."""
    params, name = equation.params, equation.primitive.name
    ranks = [atom.aval.ndim for atom in (*equation.invars[:2], *equation.outvars)]
    axes = [[Axis("other", corner)] * rank for corner, rank in enumerate(ranks)]
    if name == "dot_general":
        return _of_dot(params["dimension_numbers"], ranks, ())
    if is_grouped(equation):
        return _of_dot(params["ragged_dot_dimension_numbers"].dot_dimension_numbers, ranks, (0,))
    if name == "conv_general_dilated" and params["batch_group_count"] == 1:
        images, kernel, result = params["dimension_numbers"]
        axes[LEFT][images[0]] = axes[RESULT][result[0]] = Axis("left")
        axes[RIGHT][kernel[0]] = axes[RESULT][result[1]] = Axis("right")
    return tuple(map(tuple, axes))


def is_grouped(equation: Any) -> bool:
    """Whether an equation is a plain `ragged_dot`, in which each group of rows meets one of a stack of matrices."""
    numbers = equation.params.get("ragged_dot_dimension_numbers")
    if numbers is None or [atom.aval.ndim for atom in equation.invars] != [2, 3, 1]:
        return False
    return tuple(numbers.lhs_ragged_dimensions) == tuple(numbers.rhs_group_dimensions) == (0,)


def _of_dot(numbers: Any, ranks: Sequence[int], right_groups: Sequence[int]) -> tuple[Axes, ...]:
    def name(corner: int, axis: int) -> Axis:
        for role, listed in (("sum", numbers[0][corner]), ("batch", numbers[1][corner])):
            if axis in listed:
                return Axis(role, list(listed).index(axis))
        return Axis("group") if corner == RIGHT and axis in right_groups else Axis(("left", "right")[corner], axis)

    left, right = (tuple(name(corner, axis) for axis in range(ranks[corner])) for corner in (LEFT, RIGHT))
    batch = sorted(axis for axis in left if axis.role == "batch")
    return left, right, (*batch, *(axis for axis in (*left, *right) if axis.role in ("left", "right")))


def aligned(scale: Any, axes: Axes, target_axes: Axes, target: Any) -> Any:
    """A scale with these axes, arranged to multiply an array whose type is `target`."""
    if not axes:
        return scale
    scale = scale.transpose([axes.index(axis) for axis in target_axes if axis in axes])
    scale = jnp.expand_dims(scale, [index for index, axis in enumerate(target_axes) if axis not in axes])
    pairs = zip(target_axes, meshes.partitions(target), strict=True)
    return meshes.split_as(scale, [part if axis in axes else None for axis, part in pairs], target)
