"""The finite check, and choosing between two trees by its result."""

import collections
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lossscale._checks import describe, scalar_flag
from lossscale._shards import AxisName, layout_key, max_over_shards
from lossscale._trees import PyTree, has_tracer, is_inexact, is_numeric, named_leaves, path_name

# On a CPU, matrices smaller or narrower than these are quicker to check together.
_LARGE = 2**17
_LONG_ROW = 64
# Leaves of one shape that a GPU or TPU kernel checks together. More made the TPU compiler move more bytes.
_BATCH = 6
# The same for a CPU, where longer chains are slower to compile and to run.
_CPU_BATCH = 16


def all_finite(tree: PyTree, axis_name: AxisName = None) -> jax.Array:
    """Whether no floating or complex leaf holds an inf or a NaN. Each value is read once.

    Args:
        tree: Any pytree. Leaves of other types count as finite.
        axis_name: Axes of a `pmap`, a `vmap` or a `shard_map` with `check_vma=False` that must
            agree. Under `jit` and under `check_vma=True` all shards agree without it.

    Examples:
        >>> bool(all_finite({"w": jnp.array([3e38, 3e38]), "step": 7}))
        True
        >>> bool(all_finite([jnp.ones(2), jnp.array(jnp.nan)]))
        False
    """
    return max_over_shards((~locally_finite(tree)).astype(jnp.int32), axis_name) == 0


def locally_finite(tree: PyTree) -> jax.Array:
    """`all_finite` without the collective over manual axes."""
    return _leaves_are_finite([leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)])


@jax.jit
def _leaves_are_finite(leaves: list[jax.Array]) -> jax.Array:
    if not leaves:
        return jnp.array(True)
    groups: dict[Hashable, list[jax.Array]] = collections.defaultdict(list)
    for index, leaf in enumerate(lax.stop_gradient(leaves)):
        # Combining leaves that are sharded differently would move them between devices.
        layout = layout_key(leaf)
        groups[index if layout is None else (leaf.shape, leaf.dtype, layout)].append(leaf)
    return lax.platform_dependent(list(groups.values()), cpu=_check_by_sums, default=_check_by_flags)


def _batches(groups: Sequence[Sequence[jax.Array]], size: int) -> list[Sequence[jax.Array]]:
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _check_by_flags(groups: Sequence[Sequence[jax.Array]]) -> jax.Array:
    flags = [functools.reduce(operator.and_, map(jnp.isfinite, batch)).all() for batch in _batches(groups, _BATCH)]
    return functools.reduce(operator.and_, flags)


def _check_by_sums(groups: Sequence[Sequence[jax.Array]]) -> jax.Array:
    """Sums terms that are zero for a finite value and NaN otherwise: a CPU reduces floats faster than booleans.

    Every sum is float32, so that XLA merges those over sharded leaves into one collective.
    """
    sums = [functools.reduce(operator.add, map(_zero_or_nan, batch)).sum() for batch in _batches(groups, _CPU_BATCH)]
    # The root keeps zero and NaN, and XLA deems it too costly to repeat. Without it, XLA copies all these
    # additions into every select that uses the flag, and compile time grows with the square of the leaves.
    return jnp.isfinite(jnp.sqrt(functools.reduce(operator.add, sums)))


def _zero_or_nan(leaf: jax.Array) -> jax.Array:
    if leaf.dtype != jnp.float32:
        return jnp.where(jnp.isfinite(leaf), jnp.float32(0), jnp.float32(jnp.nan))
    if leaf.ndim == 2 and leaf.size >= _LARGE and leaf.shape[1] >= _LONG_ROW and layout_key(leaf) == ():
        return leaf @ jnp.zeros(leaf.shape[1], jnp.float32)  # as fast as reading the matrix
    return leaf - leaf


def select_tree(pred: Any, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Takes every leaf from `on_true` if the boolean scalar `pred` holds, and from `on_false` if not.

    The trees must agree in structure, shapes and dtypes, and in every leaf that is not a number.

    Examples:
        >>> select_tree(False, {"w": jnp.ones(2)}, {"w": jnp.zeros(2)})
        {'w': Array([0., 0.], dtype=float32)}
    """
    pred = scalar_flag("pred", pred)
    check_same_structure("on_true", on_true, "on_false", on_false)
    return jax.tree.map_with_path(functools.partial(_select_leaf, pred), on_true, on_false)


def _select_leaf(pred: Any, path: Sequence[Any], on_true: Any, on_false: Any) -> Any:
    if on_true is on_false:
        return on_true
    if all(is_numeric(x) or isinstance(x, bool) for x in (on_true, on_false)):
        first, second = jax.typeof(on_true), jax.typeof(on_false)
        if first.shape == second.shape and (first.dtype == second.dtype or first.weak_type or second.weak_type):
            return jnp.where(pred, on_true, on_false)
        found = f"{first.dtype}{list(first.shape)} and {second.dtype}{list(second.shape)}"
    elif not is_numeric(on_true) and not is_numeric(on_false) and on_true == on_false:
        return on_true
    else:
        found = f"{describe(on_true)} and {describe(on_false)}"
    raise TypeError(
        f"The trees to select between differ at {path_name(path) or 'the root'}: {found}. "
        "Give both the same shape and dtype there."
    )


def check_same_structure(name: str, tree: PyTree, other_name: str, other: PyTree) -> None:
    if operator.eq(jax.tree.structure(tree), jax.tree.structure(other)):
        return
    unmatched = sorted({path for path, _ in named_leaves(tree)} ^ {path for path, _ in named_leaves(other)})
    detail = f"only one has {unmatched[:5]}" if unmatched else "their containers or static fields differ"
    raise ValueError(f"{name} and {other_name} must have the same tree structure, but {detail}.")


def commit_if_finite(applied: Any, new: PyTree, old: PyTree) -> PyTree:
    """Running statistics after a step: `old` if it was skipped, and wherever `new` is not finite.

    A variance can overflow while the loss and the gradients stay finite.
    """

    def commit(new_leaf: Any, old_leaf: Any) -> Any:
        if new_leaf is old_leaf:
            return old_leaf
        usable = applied & jnp.isfinite(new_leaf) if is_inexact(new_leaf) else applied
        return jnp.where(usable, jnp.asarray(new_leaf, jnp.result_type(old_leaf)), old_leaf)

    return jax.tree.map(commit, new, old)


def nonfinite_paths(tree: PyTree) -> list[str]:
    """The paths of the leaves that hold an inf or a NaN. It waits for the device, so call it outside `jit`.

    Examples:
        >>> nonfinite_paths({"classifier": {"kernel": jnp.array([jnp.inf]), "bias": jnp.zeros(1)}})
        ['classifier/kernel']
    """
    if has_tracer(tree):
        raise TypeError(
            "nonfinite_paths needs concrete values but the tree is being traced. "
            "Return the tree from the jitted step and call it there, or use all_finite inside."
        )
    flags = [(path, locally_finite(leaf)) for path, leaf in named_leaves(tree)]
    return [path for path, finite in flags if not finite]
