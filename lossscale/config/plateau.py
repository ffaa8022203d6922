"""ReduceOnPlateau by Paddle's rule. optax's version counts patience and cooldown differently, and only minimises."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lossscale._jax.frames import warn
from lossscale._util.trees import PyTree
from lossscale.config.fields import Field, integer, number, one_of
from lossscale.finite import select_tree

KEYS = {
    "mode": Field(one_of(["min", "max"]), "min"),
    "factor": Field(number(0, 1, below=True), 0.1),
    "patience": Field(integer(), 10),
    "threshold": Field(number(), 1e-4),
    "threshold_mode": Field(one_of(["rel", "abs"]), "rel"),
    "cooldown": Field(integer(), 0),
    "min_lr": Field(number(), 0.0),
    "epsilon": Field(number(), 1e-8),
}


class PlateauState(NamedTuple):
    """Its fields are the checkpoint format. Metrics are negated in mode "max", so lower is always better."""

    plateau_factor: jax.Array
    best_metric: jax.Array
    bad_epochs: jax.Array
    cooldown_left: jax.Array
    steps_in_epoch: jax.Array
    metric_mean: jax.Array
    metrics_seen: jax.Array


def reduce_on_plateau(keys: SimpleNamespace, steps_per_epoch: int) -> optax.GradientTransformationExtraArgs:
    """Scales updates down when the mean of an epoch's `metric=`, or else `value=`, stops improving."""

    def init(params: PyTree) -> PlateauState:
        bad, cooldown, steps, seen = (jnp.zeros((), jnp.int32) for _ in range(4))
        return PlateauState(jnp.float32(1), jnp.float32(jnp.inf), bad, cooldown, steps, jnp.float32(0), seen)

    def update(
        updates: PyTree, state: PlateauState, params: PyTree = None, *, metric: Any = None, value: Any = None, **_: Any
    ) -> tuple[PyTree, PlateauState]:
        if metric is None and value is None:
            warn("ReduceOnPlateau got no metric. Pass metric= to update, or metric=jnp.nan on steps that have none.")
        given = next(x for x in (metric, value, jnp.nan) if x is not None)
        observed = jnp.asarray(given, jnp.float32) * (1 if keys.mode == "min" else -1)
        seen = state.metrics_seen + 1
        mean = state.metric_mean + (observed - state.metric_mean) / seen.astype(jnp.float32)
        new = select_tree(jnp.isfinite(observed), state._replace(metric_mean=mean, metrics_seen=seen), state)
        new = new._replace(steps_in_epoch=(state.steps_in_epoch + 1) % steps_per_epoch)
        new = select_tree((new.steps_in_epoch == 0) & (new.metrics_seen > 0), _end_epoch(keys, new), new)
        return optax.tree.scale(state.plateau_factor, updates), new

    return optax.GradientTransformationExtraArgs(init, update)


def _end_epoch(keys: SimpleNamespace, state: PlateauState) -> PlateauState:
    best, cooling = state.best_metric, state.cooldown_left > 0
    margin = keys.threshold * (jnp.abs(best) if keys.threshold_mode == "rel" else 1)
    improved = ~cooling & (jnp.isinf(best) | (state.metric_mean < best - margin))
    bad_epochs = jnp.where(cooling | improved, 0, state.bad_epochs + 1)
    reduce = bad_epochs > keys.patience
    rate = keys.learning_rate * state.plateau_factor
    lower = jnp.maximum(rate * keys.factor, keys.min_lr)
    factor = jnp.where(reduce & (rate - lower > keys.epsilon), lower / keys.learning_rate, state.plateau_factor)
    return state._replace(
        plateau_factor=factor,
        best_metric=jnp.where(improved, state.metric_mean, best),
        bad_epochs=jnp.where(reduce, 0, bad_epochs),
        cooldown_left=jnp.where(reduce, keys.cooldown, jnp.maximum(state.cooldown_left - 1, 0)),
        metric_mean=jnp.zeros_like(state.metric_mean),
        metrics_seen=jnp.zeros_like(state.metrics_seen),
    )
