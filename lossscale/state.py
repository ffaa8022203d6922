"""The optimizer state that carries a scaler: its fields, finding it, and reading it."""

import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from lossscale._checks import count_setting, describe
from lossscale._shards import max_over_shards
from lossscale._trees import PyTree, has_tracer, is_nnx_variable, path_name
from lossscale.finite import locally_finite
from lossscale.scalers import LossScale, readable


class StepLog(struct.PyTreeNode):
    """What became of the steps so far, and the wrapper's settings that `value_and_grad` must know."""

    finite: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    skip_streak: jax.Array
    axis_names: tuple[Hashable, ...] = struct.field(pytree_node=False)
    scaled_grads: bool = struct.field(pytree_node=False)

    def record(self, applied: jax.Array) -> "StepLog":
        increment = optax.safe_increment
        return self.replace(
            finite=applied,
            applied_steps=jnp.where(applied, increment(self.applied_steps), self.applied_steps),
            skipped_steps=jnp.where(applied, self.skipped_steps, increment(self.skipped_steps)),
            skip_streak=jnp.where(applied, 0, increment(self.skip_streak)),
        )


class LossScaleState(NamedTuple):
    """The state of `with_loss_scale` and `zero_on_overflow`. Its fields are the checkpoint format."""

    scaler: LossScale
    step_log: StepLog
    inner_state: optax.OptState


class Stats(NamedTuple):
    """How training is going, as arrays.

    Attributes:
        loss_scale: The scale that the next step will use.
        finite: Whether the last step was applied; true before the first.
        applied_steps: Steps applied so far. The counters stop at 2**31 - 1.
        skipped_steps: Steps skipped so far.
        skip_streak: Steps skipped since the last applied one.
    """

    loss_scale: jax.Array
    finite: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    skip_streak: jax.Array

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{name}={readable(x)}' for name, x in self._asdict().items())})"


class StalledError(RuntimeError):
    """Training has skipped too many steps in a row."""


def judge_step(holder: LossScaleState | LossScale, grads: PyTree, loss: PyTree) -> tuple[jax.Array, jax.Array]:
    """Whether to apply a step, and whether its loss was finite: the same on all shards, in one collective."""
    severity = jnp.where(locally_finite(loss), (~locally_finite(grads)).astype(jnp.int32), 2)
    if isinstance(holder, LossScaleState):
        severity = max_over_shards(severity, holder.step_log.axis_names, shared_like=holder.scaler)
    else:
        severity = max_over_shards(severity, None, shared_like=holder)
    severity = jax.lax.optimization_barrier(severity)  # or XLA repeats the check's last steps in every use
    return severity == 0, severity < 2


def find_holders(source: Any) -> dict[str, LossScaleState | LossScale]:
    """Every loss-scale state or bare scaler in `source`, by path."""
    return dict(_walk(source, ()))


def _walk(tree: Any, prefix: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    stops = (LossScaleState, LossScale, optax.MultiStepsState, optax.ApplyIfFiniteState)
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, stops)):
        here = (*prefix, *path)
        if isinstance(node, LossScaleState | LossScale):
            yield path_name(here), node
        if isinstance(node, LossScaleState | optax.ApplyIfFiniteState):
            inside = list(_walk(node.inner_state, (*here, jax.tree_util.GetAttrKey("inner_state"))))
            if inside and isinstance(node, optax.ApplyIfFiniteState):
                warnings.warn(
                    "optax.apply_if_finite hides overflows from the loss scaler inside it, so the scale "
                    "does not back off. Remove it: with_loss_scale skips non-finite steps itself.",
                    stacklevel=2,
                )
            yield from inside
        elif isinstance(node, optax.MultiStepsState) and find_holders(node.inner_opt_state):
            raise ValueError(
                "optax.MultiSteps is outside the loss scaler, where one overflow leaves its accumulator "
                "NaN for ever. Put it inside: with_loss_scale(optax.MultiSteps(inner, k))."
            )


def find_holder(source: Any) -> LossScaleState | LossScale:
    """The one loss-scale state or bare scaler in `source`, with arrays in place of NNX variables."""
    holders = find_holders(source)
    if len(holders) > 1:
        raise ValueError(
            f"source holds several loss scalers, at {[path or 'the root' for path in holders]}. "
            "Wrap the whole optimizer once, as in with_loss_scale(optax.partition(...)), "
            "or pass only the state that you mean."
        )
    if not holders:
        if hasattr(source, "init") and hasattr(source, "update"):
            raise TypeError("source is an optimizer, which holds no loss scaler. Pass its state, tx.init(params).")
        raise ValueError(
            f"source, {describe(source)}, holds no loss scaler. Wrap the optimizer with "
            "lossscale.with_loss_scale and pass its state, the TrainState or the nnx.Optimizer."
        )
    (holder,) = holders.values()
    return jax.tree.map(lambda x: x.get_value() if is_nnx_variable(x) else x, holder, is_leaf=is_nnx_variable)


def get_scaler(source: Any) -> LossScale:
    """The scaler in an optimizer state, a `TrainState` or an `nnx.Optimizer`. A scaler gives itself."""
    holder = find_holder(source)
    return holder.scaler if isinstance(holder, LossScaleState) else holder


def stats(source: Any) -> Stats:
    """The scale and step counts in an optimizer state, a `TrainState` or an `nnx.Optimizer`.

    It works inside `jit` and does not wait for the device.
    """
    state = find_holder(source)
    if not isinstance(state, LossScaleState):
        raise TypeError(
            "source holds a bare scaler, which counts no steps. Pass the state of an optimizer "
            "wrapped by lossscale.with_loss_scale, or read scaler.loss_scale."
        )
    log = state.step_log
    return Stats(state.scaler.loss_scale, log.finite, log.applied_steps, log.skipped_steps, log.skip_streak)


def raise_if_stalled(source: Any, max_skips: int = 50) -> None:
    """Raises `StalledError` once `max_skips` steps in a row have been skipped.

    It waits for the device, so call it outside `jit` and only now and then.
    """
    limit = count_setting("max_skips", max_skips)
    current = stats(source)
    if has_tracer(current):
        raise TypeError(
            "raise_if_stalled needs concrete values but the state is being traced. "
            "Call it outside jit, or read stats(source).skip_streak inside."
        )
    streak = on_host(current.skip_streak).max()
    if streak >= limit:
        raise StalledError(
            f"The last {streak} steps were all skipped because the loss or a gradient was not finite; "
            f"the loss scale is {on_host(current.loss_scale).min():g}. "
            "Run lossscale.analyze(loss_fn, params, batch) to find the first non-finite value and its remedy."
        )


def on_host(array: Any) -> np.ndarray:
    """The values of an array that this process holds."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return np.concatenate([shard.data for shard in array.addressable_shards])
    return np.asarray(array)
