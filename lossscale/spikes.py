"""The rule that tells a spike from the ordinary noise of recent steps."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from lossscale._util.checks import count_setting, real_setting

# No step is a spike until this many are on record.
_WARM_UP = 10
# The present level is that of the last few steps, since norms and losses drift within a window.
_LATEST = 16
# A jump counts as at most this many mean jumps, or one spike that was applied would hide others for a whole window.
_LARGEST_JUMP = 4


@dataclasses.dataclass(frozen=True)
class SpikeRule:
    """When `with_loss_scale(..., spikes=rule)` skips a step that is finite.

    A step is a spike if its gradient norm, or its loss where `value=` is given, stands `threshold`
    deviations above the mean of the last 16 applied steps and is also `min_ratio` times their largest.
    The deviation is that of the logarithm from one step to the next, so a falling curve does not widen it.
    However noisy the run, `2**threshold` times the largest in the window is far enough.
    The first 10 steps only teach the rule. A gradient whose square overflows float32 is always skipped.

    Args:
        window: How many applied steps the deviation is taken over; at least 2.
        threshold: How many deviations make a spike.
        min_ratio: How many times the largest of the latest steps a spike is at least; 1 or more.
        patience: After this many spikes in a row, or in quick succession, the next one is applied and
            sets the new level.

    Examples:
        >>> import optax
        >>> import lossscale as ls
        >>> tx = ls.with_loss_scale(optax.sgd(0.1), None, spikes=ls.SpikeRule())
        >>> state = tx.init(1.0)
        >>> for gradient in [1.0, 1.2] * 5 + [500.0]:
        ...     update, state = tx.update(gradient, state)
        >>> int(ls.stats(state).skipped_steps), float(abs(update))
        (1, 0.0)
    """

    window: int = 128
    threshold: float = 6.0
    min_ratio: float = 4.0
    patience: int = 20

    def __post_init__(self) -> None:
        for name in ("window", "patience"):
            object.__setattr__(self, name, count_setting(name, getattr(self, name)))
        for name in ("threshold", "min_ratio"):
            object.__setattr__(self, name, real_setting(name, getattr(self, name)))
        if self.window < 2:
            raise ValueError(f"window must be at least 2 for steps to be compared, got {self.window}. Try 128.")
        if not 0 < self.threshold < math.inf:
            raise ValueError(f"threshold must be a positive number of deviations, got {self.threshold:g}. Try 6.")
        if not 1 <= self.min_ratio < math.inf:
            raise ValueError(f"min_ratio must be finite and at least 1, got {self.min_ratio:g}. Try 4.")


def stands_out(rule: SpikeRule, recent: jax.Array, values: jax.Array) -> jax.Array:
    """Whether any of `values` is far above its row of `recent`, which has the newest last and zeros in empty places."""
    known = recent != 0
    count = known.sum(-1, dtype=jnp.int32)
    floor = _floor(recent, known)
    logs, value_logs = _log_above(recent, floor[:, None]), _log_above(values, floor)
    deviation = _deviation(logs, known, count)
    latest, known_latest = logs[:, -_LATEST:], known[:, -_LATEST:]
    mean = latest.sum(-1, where=known_latest) / _as_divisor(jnp.minimum(count, _LATEST))
    largest = latest.max(-1, where=known_latest, initial=-100.0)
    # In a very noisy run, so many deviations would pass a step that dwarfs the whole window.
    ceiling = logs.max(-1, where=known, initial=-100.0) + rule.threshold * math.log(2)
    limit = jnp.maximum(jnp.minimum(mean + rule.threshold * deviation, ceiling), largest + math.log(rule.min_ratio))
    return ((count >= min(_WARM_UP, rule.window)) & (values != 0) & (value_logs > limit)).any()


def _deviation(logs: jax.Array, known: jax.Array, count: jax.Array) -> jax.Array:
    jumps = jnp.where(known[:, :-1], jnp.abs(jnp.diff(logs)), 0)
    largest_jump = _LARGEST_JUMP * jumps.sum(-1) / _as_divisor(count - 1)
    squares = jnp.square(jnp.minimum(jumps, largest_jump[:, None])).sum(-1)
    return jnp.sqrt(squares / _as_divisor(2 * (count - 1)))


def _floor(recent: jax.Array, known: jax.Array) -> jax.Array:
    """What ratios are measured from: zero, or for a loss that can be negative, a little under its lowest value."""
    lowest = recent.min(-1)
    spread = recent.max(-1, where=known, initial=jnp.finfo(jnp.float32).min) - lowest
    return jnp.where(lowest < 0, lowest - jnp.maximum(spread, -lowest / 16), 0)


def _log_above(values: jax.Array, floor: jax.Array) -> jax.Array:
    limits = jnp.finfo(jnp.float32)
    return jnp.log(jnp.clip(values - floor, limits.tiny, limits.max))


def _as_divisor(count: jax.Array) -> jax.Array:
    return jnp.maximum(count, 1).astype(jnp.float32)
