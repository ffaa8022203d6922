"""Tracing an optimizer, to choose the leaves of its state to narrow or to say why none can be."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lossscale._memory import averages
from lossscale._util.trees import PyTree, Remainder, is_array, path_name, take_leaves, widen

_SMALLEST_LEAF = 4096
_ONLY_A_PART = (
    "wrap only the part that keeps averages, as in optax.MultiSteps(with_narrow_state(optax.adam(...)), k) or "
    "optax.chain(with_narrow_state(optax.scale_by_adam()), ...)"
)


def _is_shaped(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def is_wider(leaf: Any, dtype: np.dtype) -> bool:
    """Whether `leaf` is a floating array with more bytes an element than `dtype`."""
    return _is_shaped(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > dtype.itemsize


def is_large(leaf: Any) -> bool:
    return _is_shaped(leaf) and leaf.size >= _SMALLEST_LEAF


def could_shrink(leaf: Any, dtype: np.dtype) -> bool:
    return is_large(leaf) and is_wider(leaf, dtype)


def initial_state(inner: optax.GradientTransformation, params: PyTree) -> tuple[PyTree, Any]:
    """The types of `inner`'s first state, and the program that makes its arrays."""
    program, types, remainder = _trace(lambda params: inner.init(widen(params)), params)
    return remainder.fill(types), program


def choose_leaves(inner: optax.GradientTransformation, params: PyTree, dtype: np.dtype) -> list[int]:
    """The positions of the leaves of `inner`'s state to narrow."""
    state, program = initial_state(inner, params)
    leaves = jax.tree.leaves(state)
    wanted = [position for position, leaf in enumerate(leaves) if could_shrink(leaf, dtype)]
    if not wanted:
        return []
    types = jax.tree.map(_widened_type, params)
    gradients = types.fast if isinstance(types, optax.LookaheadParams) else types
    try:
        reasons = _objections(inner, gradients, state, types, {})
    except Exception:
        # It needs extra arguments or named axes, which `init` lacks. `check_leaves` will have them.
        reasons = {}
    sizes = [leaf.size for leaf in jax.tree.leaves(gradients) if _is_shaped(leaf)]
    per_weight = {*sizes, sum(sizes)}  # optax.flatten joins all the leaves
    reasons |= {x: "does not have one number for each weight" for x in wanted if leaves[x].size not in per_weight}
    arrays = _array_positions(state)
    reasons |= {arrays[x]: "starts as a copy of the parameters" for x in averages.dependent_results(program)}
    chosen = [position for position in wanted if position not in reasons]
    if not chosen:
        raise ValueError(
            f"with_narrow_state can narrow none of this optimizer's state: {_explained(state, wanted, reasons)}. "
            "Use the optimizer without with_narrow_state, or choose one that keeps running averages, such as AdamW."
        )
    return chosen


def check_leaves(
    inner: optax.GradientTransformation,
    narrow: Collection[int],
    gradients: PyTree,
    state: PyTree,
    params: PyTree,
    extra: dict[str, Any],
) -> None:
    """Raises if the update, traced with its real arguments, cannot bear the rounding of these leaves."""
    reasons = _objections(inner, gradients, state, params, extra) if narrow else {}
    if spoiled := [position for position in narrow if position in reasons]:
        raise ValueError(
            f"with_narrow_state would spoil this optimizer's state: {_explained(state, spoiled, reasons)}. Its update "
            "needs arguments or axes that init does not have, so this could not be kept in float32 from the start. "
            f"Use the optimizer without with_narrow_state, or {_ONLY_A_PART}."
        )


def _objections(
    inner: optax.GradientTransformation, gradients: PyTree, state: PyTree, params: PyTree, extra: dict[str, Any]
) -> dict[int, str]:
    arrays = _array_positions(state)

    def update(gradients: PyTree, params: PyTree, state: PyTree) -> PyTree:
        updates, new_state = inner.update(gradients, state, params, **extra)
        new_leaves = jax.tree.leaves(new_state)
        return [jax.lax.stop_gradient(new_leaves[position]) for position in arrays], updates

    program, _, _ = _trace(update, gradients, params, state)
    found = averages.objections(program, len(_array_positions(gradients)), len(_array_positions(params)), len(arrays))
    return {arrays[index]: reason for index, reason in found.items()}


def _trace(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Any, list[Any], Remainder]:
    """The closed jaxpr from the arrays in `args` to those in the result, the latter's types, and the rest of it."""
    arrays, rest = take_leaves(args, _is_shaped)
    remainders = []

    def arrays_only(arrays: list[Any]) -> list[Any]:
        results, remainder = take_leaves(fn(*rest.fill(arrays)), is_array)
        remainders.append(remainder)
        return results

    with warnings.catch_warnings(action="ignore"):  # the real call gives them
        program, types = jax.make_jaxpr(arrays_only, return_shape=True)(arrays)
    return program, types, remainders[0]


def _widened_type(leaf: Any) -> Any:
    return jax.eval_shape(widen, leaf) if _is_shaped(leaf) else leaf


def _array_positions(tree: PyTree) -> list[int]:
    return [position for position, leaf in enumerate(jax.tree.leaves(tree)) if _is_shaped(leaf)]


def _explained(state: PyTree, positions: Collection[int], reasons: dict[int, str]) -> str:
    """Each reason once, with the first leaf that it applies to."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    examples = {reasons[position]: path_name(paths[position]) for position in sorted(positions, reverse=True)}
    return "; ".join(f"{name!r} {reason}" for reason, name in examples.items())
