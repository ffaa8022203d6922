"""The decision on one step, which every shard takes alike."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from lossscale._guard.finite_kernels import NORM_LIMIT, finite_and_norm
from lossscale._guard.shards import max_over_shards, varying_axes
from lossscale._util.trees import PyTree, inexact_leaves
from lossscale.finite import locally_finite
from lossscale.scalers import LossScale
from lossscale.spikes import stands_out
from lossscale.state import LossScaleState, SpikeLog, StepLog

# What is wrong with a step. The shards take the worst.
_NOTHING, _BAD_GRADIENT, _BAD_LOSS = 0, 1, 2


class Measurements(NamedTuple):
    """What the spike rule saw in a step, and what it made of it."""

    norm: jax.Array
    loss: jax.Array  # zero if none was given
    is_outlier: jax.Array
    is_spike: jax.Array  # skipped although finite


class Decision(NamedTuple):
    applied: jax.Array
    adjusts_scale: jax.Array  # no scale cures a non-finite loss or a spike
    measured: Measurements | None = None


def judge_step(holder: LossScaleState | LossScale, grads: PyTree, loss: PyTree, *, unreduced: bool = False) -> Decision:
    """Decides with one read of the gradients and one collective.

    Args:
        holder: The state before the step.
        grads: Unscaled gradients.
        loss: The loss, or None.
        unreduced: The gradients may yet be averaged over shards, which shrinks their noise.
    """
    scaler, log = (holder.scaler, holder.step_log) if isinstance(holder, LossScaleState) else (holder, None)
    axis_names = log.axis_names if log else ()
    if not isinstance(log, SpikeLog):
        fault = max_over_shards(_fault(locally_finite(grads), loss), axis_names, shared_like=scaler)
        fault = lax.optimization_barrier(fault)  # or XLA repeats the check's last steps in every use
        return Decision(applied=fault == _NOTHING, adjusts_scale=fault != _BAD_LOSS)

    finite, norm = finite_and_norm(inexact_leaves(grads))
    if unreduced:
        norm = jnp.where(norm < NORM_LIMIT, norm / math.sqrt(_shard_count(norm, axis_names, scaler)), norm)
    figures = jnp.stack([_fault(finite, loss).astype(jnp.float32), norm, _as_number(loss)])
    figures = max_over_shards(figures, axis_names, shared_like=scaler)
    fault, norm, number = figures
    is_outlier = stands_out(log.rule, jnp.stack([log.recent_norms, log.recent_losses]), figures[1:])
    is_new_level = log.spike_pressure >= log.rule.patience
    is_spike = (fault == _NOTHING) & ((norm >= NORM_LIMIT) | (is_outlier & ~is_new_level))
    applied = (fault == _NOTHING) & ~is_spike
    adjusts_scale = applied | (fault == _BAD_GRADIENT)
    return lax.optimization_barrier(Decision(applied, adjusts_scale, Measurements(norm, number, is_outlier, is_spike)))


def _fault(grads_are_finite: jax.Array, loss: PyTree) -> jax.Array:
    return jnp.where(locally_finite(loss), (~grads_are_finite).astype(jnp.int32), _BAD_LOSS)


def _as_number(loss: PyTree) -> jax.Array:
    means = [jnp.real(leaf).astype(jnp.float32).mean() for leaf in inexact_leaves(lax.stop_gradient(loss))]
    return jnp.nan_to_num(sum(means, jnp.float32(0)))


def _shard_count(norm: jax.Array, axis_names: tuple[Hashable, ...], scaler: LossScale) -> int:
    return math.prod(map(lax.axis_size, (varying_axes(norm) - varying_axes(scaler)) | set(axis_names)))


def record(log: StepLog, decision: Decision) -> StepLog:
    """The step log after this step."""
    applied, _, measured = decision
    log = log.record(applied)
    if measured is None or not isinstance(log, SpikeLog):
        return log
    # An overflowing square never becomes the new level, so it does not count towards one.
    raised = log.spike_pressure + (measured.is_spike & (measured.norm < NORM_LIMIT)).astype(jnp.float32)
    eased = jnp.where(measured.is_outlier, 0, log.spike_pressure * (1 - 1 / log.rule.window))
    return log.replace(
        recent_norms=_appended(log.recent_norms, measured.norm, applied),
        recent_losses=_appended(log.recent_losses, measured.loss, applied),
        spike_pressure=jnp.where(applied, eased, raised),
        skipped_spikes=jnp.where(measured.is_spike, optax.safe_increment(log.skipped_spikes), log.skipped_spikes),
    )


def _appended(recent: jax.Array, value: jax.Array, applied: jax.Array) -> jax.Array:
    """Zeros are left out: they have no logarithm, and they mark the empty places."""
    return jnp.where(applied & (value != 0), jnp.append(recent[1:], value), recent)
