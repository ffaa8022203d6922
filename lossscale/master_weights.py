"""A float32 copy of half-precision parameters, in which small updates add up."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lossscale._util.trees import PyTree, is_inexact_array, widen
from lossscale.optimizer import Transformation, as_transformation
from lossscale.state import inner_attribute

# Rounding to float16 or bfloat16 moves a value by less than this share of it plus this amount.
_ROUNDING_SHARE = 2.0**-7
_ROUNDING_AMOUNT = 2.0**-24


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`. Its fields are the checkpoint format."""

    master_params: PyTree
    inner_state: optax.OptState

    def __getattr__(self, name: str) -> Any:
        return inner_attribute(self, name)


def with_master_weights(inner: Transformation) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on a float32 copy of the parameters, and has the parameters follow the copy.

    Use it inside `with_loss_scale` when parameters are stored in float16 or bfloat16, where an update
    below the rounding step would be lost. If you overwrite a parameter, as when loading weights, the
    copy takes the new value, provided that it differs by more than rounding explains (1 part in 128).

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
        params = widen(params)
        before = _map_present(_unless_overwritten, state.master_params, params)
        updates, inner_state = inner.update(widen(updates), state.inner_state, before, **extra)
        after = _map_present(optax.apply_updates, before, updates)
        updates = _map_present(lambda u, master, param: u + (master - param), updates, before, params)
        return updates, MasterWeightsState(after, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _unless_overwritten(master: jax.Array, param: jax.Array) -> jax.Array:
    follows = jnp.abs(param - master) <= _ROUNDING_SHARE * jnp.abs(param) + _ROUNDING_AMOUNT
    return jnp.where(follows, master, param)


def _map_present(fn: Any, first: PyTree, *rest: PyTree) -> PyTree:
    """Maps where every tree has a floating leaf, and keeps the leaf of `first` elsewhere."""

    def apply(*leaves: Any) -> Any:
        return fn(*leaves) if all(map(is_inexact_array, leaves)) else leaves[0]

    return jax.tree.map(apply, first, *rest, is_leaf=lambda node: node is None)
