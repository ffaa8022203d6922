"""A float32 copy of half-precision parameters, in which small updates add up."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lossscale._util.trees import PyTree, for_equinox, is_inexact_array, is_narrow, widen
from lossscale.optimizer import Transformation, as_transformation, taken_by
from lossscale.state import inner_attribute

# Most devices flush float32 values below this to zero.
_SMALLEST_NORMAL = 2.0**-126


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`. Its fields are the checkpoint format."""

    master_params: PyTree
    inner_state: optax.OptState

    @property
    def needs_stored_params(self) -> bool:
        """Tells `with_loss_scale` not to widen the parameters, whose type decides what counts as a change."""
        return True

    def __getattr__(self, name: str) -> Any:
        return inner_attribute(self, name)


def with_master_weights(inner: Transformation) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on a float32 copy of the parameters, and has the parameters follow the copy.

    Use it inside `with_loss_scale` when parameters are stored in float16, bfloat16 or float8, where an
    update below the rounding step would be lost. If you overwrite a parameter, as when loading or clipping
    weights, the copy takes the new value. For a float32 leaf any change counts. For a narrower one, the
    change must be more than its rounding explains, which is about 1 part in 128 for bfloat16.

    Args:
        inner: The optimizer to run on the copy.

    Returns:
        An optimizer whose `update` needs `params`, and whose state holds the copy as `master_params`.

    Examples:
        >>> tx = with_master_weights(optax.sgd(1e-4))
        >>> weight = jnp.float16(1)
        >>> state = tx.init(weight)
        >>> for _ in range(200):
        ...     update, state = tx.update(jnp.float32(1), state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> round(float(weight), 3)
        0.98
    """
    inner = as_transformation("inner", inner)

    def init(params: PyTree) -> MasterWeightsState:
        # A copy, so that the parameters and the state can both be donated.
        master = jax.tree.map(lambda x: jnp.array(x) if is_inexact_array(x) else x, widen(params))
        return MasterWeightsState(master, inner.init(widen(params)))

    def update(
        updates: PyTree, state: MasterWeightsState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, MasterWeightsState]:
        if params is None:
            raise ValueError("with_master_weights needs params. Call tx.update(grads, opt_state, params).")
        before = _map_present(_unless_overwritten, state.master_params, params)
        updates, inner_state = inner.update(widen(updates), state.inner_state, before, **taken_by(inner, extra))
        after = _map_present(optax.apply_updates, before, updates)
        updates = _map_present(lambda u, master, param: u + (master - param), updates, before, widen(params))
        return for_equinox(updates, params), MasterWeightsState(after, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _unless_overwritten(master: jax.Array, param: jax.Array) -> jax.Array:
    """The copy where `param` is still a rounding of it, and `param` elsewhere."""
    if not is_narrow(param.dtype):
        return jnp.asarray(param, master.dtype)
    limits, wide = jnp.finfo(param.dtype), widen(param)
    step = float(limits.eps) * jnp.abs(wide) + max(float(limits.smallest_subnormal), _SMALLEST_NORMAL)
    return jnp.where(jnp.abs(wide - master) <= step, master, wide)


def _map_present(fn: Any, first: PyTree, *rest: PyTree) -> PyTree:
    """Maps where every tree has a floating leaf, and keeps the leaf of `first` elsewhere."""

    def apply(*leaves: Any) -> Any:
        return fn(*leaves) if all(map(is_inexact_array, leaves)) else leaves[0]

    return jax.tree.map(apply, first, *rest, is_leaf=lambda node: node is None)
