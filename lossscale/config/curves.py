"""The shape of each named learning-rate schedule after its warm-up."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lossscale._jax.frames import warn
from lossscale.config import plateau
from lossscale.config.fields import IGNORED, ConfigError, Field, integer, listing, number, one_of, switch


class Clock(NamedTuple):
    """The time base of a curve. A tick is a step, or an epoch with `by_epoch`.

    Attributes:
        length: Ticks from the end of the warm-up to the end of the run.
        path: The section's path, for errors.
    """

    epochs: int
    ticks_per_epoch: int
    length: float
    path: str


class Curve(NamedTuple):
    keys: dict[str, Field]
    build: Callable[[SimpleNamespace, Clock], optax.Schedule]
    warms_up_to: str | None = None  # the key of the rate at which a warm-up ends, if not the curve's first


def _constant(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    return optax.constant_schedule(keys.learning_rate)


def _linear(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    if clock.length <= 0:
        return _constant(keys, clock)
    if not keys.cycle:
        return optax.polynomial_schedule(keys.learning_rate, keys.end_lr, keys.power, clock.length)

    def cycling(tick: jax.Array) -> jax.Array:
        span = clock.length * jnp.maximum(jnp.ceil(tick / clock.length), 1)
        return (keys.learning_rate - keys.end_lr) * jnp.maximum(1 - tick / span, 0) ** keys.power + keys.end_lr

    return cycling


def _cosine(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    if clock.length <= 0:
        return _constant(keys, clock)
    # Not optax's, which stops at its length: a positive last_epoch carries the counter beyond that.
    return lambda tick: _anneal(keys.learning_rate, keys.eta_min, tick / clock.length)


def _anneal(start: float, end: float, progress: Any) -> Any:
    return end + (start - end) * jnp.cos(jnp.pi / 2 * progress) ** 2


def _step(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    period = min(max(int(keys.step_size * clock.ticks_per_epoch), 1), 2**30)  # Paddle rounds it down
    return lambda tick: keys.learning_rate * keys.gamma ** (tick // period)


def _staircase(key: str, epochs: Sequence[float], values: Sequence[float], clock: Clock) -> optax.Schedule:
    if any(later <= earlier for earlier, later in itertools.pairwise(epochs)):
        raise ConfigError(f"{clock.path}.{key}: must increase, got {list(epochs)}.")
    boundaries = [min(math.ceil(round(epoch * clock.ticks_per_epoch, 6)), 2**31 - 1) for epoch in epochs]
    return optax.join_schedules([optax.constant_schedule(value) for value in values], boundaries)


def _piecewise(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    if len(keys.values) != len(keys.decay_epochs) + 1:
        raise ConfigError(
            f"{clock.path}.values: {len(keys.decay_epochs)} boundaries in decay_epochs need "
            f"{len(keys.decay_epochs) + 1} values, got {len(keys.values)}. Add or remove one, "
            "and check for decimal commas."
        )
    schedule = _staircase("decay_epochs", keys.decay_epochs, keys.values, clock)
    if keys.learning_rate is not None:
        # Two staircases that differ do so at the start or at a boundary of one of them.
        epochs = np.array([x for x in (*keys.decay_epochs, *range(0, 3000, 30)) if x < clock.epochs])
        ours = np.array(keys.values)[np.searchsorted(keys.decay_epochs, epochs, side="right")]
        if not np.allclose(ours, keys.learning_rate * 0.1 ** (epochs // 30), rtol=1e-6, atol=0):
            warn(
                f"{clock.path}.learning_rate: with this key PaddleClas discards decay_epochs and values, and divides "
                "the rate by 10 every 30 epochs. lossscale uses them as written. Remove the key to confirm that."
            )
    return schedule


def _multi_step(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    values = [keys.learning_rate * keys.gamma**index for index in range(len(keys.milestones) + 1)]
    return _staircase("milestones", keys.milestones, values, clock)


def _fixmatch(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    warmup = keys.num_warmup_steps

    def schedule(tick: Any) -> Any:
        decay = jnp.cos(jnp.pi * keys.num_cycles * (tick - warmup) / max(1, clock.length - warmup))
        return keys.learning_rate * jnp.where(tick < warmup, tick / max(1, warmup), jnp.maximum(decay, 0))

    return schedule


def _one_cycle(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    if keys.three_phase and keys.phase_pct >= 0.5:
        raise ConfigError(f"{clock.path}.phase_pct: must be below 0.5 with three_phase, got {keys.phase_pct:g}.")
    length = clock.epochs * clock.ticks_per_epoch  # as in PaddleClas, a warm-up does not shorten the cycle
    first, rise = keys.max_learning_rate / keys.divide_factor, keys.phase_pct * length - 1
    middle = [(2 * rise, first)] if keys.three_phase else []
    corners = [(0, first), (rise, keys.max_learning_rate), *middle, (length - 1, keys.end_learning_rate)]

    def schedule(tick: Any) -> Any:
        rate: Any = first
        for (begin, start), (finish, end) in itertools.pairwise(corners):
            progress = jnp.clip((tick - begin) / max(finish - begin, 1e-6), 0, 1)
            curved = keys.anneal_strategy == "cos"
            value = _anneal(start, end, progress) if curved else start * (1 - progress) + end * progress
            rate = jnp.where(tick >= begin, value, rate)
        return rate

    return schedule


def _cyclic(keys: SimpleNamespace, clock: Clock) -> optax.Schedule:
    up, down = keys.step_size_up, keys.step_size_down or keys.step_size_up
    period = min(up + down, 2**31 - 1)

    def schedule(tick: Any) -> Any:
        height = jnp.minimum(tick % period / up, (period - tick % period) / down)
        if keys.mode != "triangular":
            height *= 0.5 ** (tick // period) if keys.mode == "triangular2" else keys.exp_gamma**tick
        return keys.base_learning_rate + (keys.max_learning_rate - keys.base_learning_rate) * height

    return schedule


_RATE = {"learning_rate": Field(number())}
_GAMMA = Field(number(0, 1), 0.1)
_EPOCHS = Field(listing(number(0, 2**30)))

CURVES = {
    "Constant": Curve(_RATE, _constant),
    "ConstLR": Curve(_RATE, _constant),
    "Linear": Curve(
        {
            **_RATE,
            "end_lr": Field(number(), 0.0),
            "power": Field(number(above=True), 1.0),
            "cycle": Field(switch, False),
        },
        _linear,
    ),
    "Cosine": Curve({**_RATE, "eta_min": Field(number(), 0.0)}, _cosine),
    "Step": Curve({**_RATE, "step_size": Field(number(above=True)), "gamma": _GAMMA}, _step),
    "Piecewise": Curve(
        {"decay_epochs": _EPOCHS, "values": Field(listing(number())), "learning_rate": Field(number(), None)},
        _piecewise,
    ),
    "MultiStepDecay": Curve({**_RATE, "milestones": _EPOCHS, "gamma": _GAMMA}, _multi_step),
    "CosineFixmatch": Curve(
        {**_RATE, "num_warmup_steps": Field(integer(), 0), "num_cycles": Field(number(0, 1e6), 7 / 16)}, _fixmatch
    ),
    "OneCycleLR": Curve(
        {
            "max_learning_rate": Field(number()),
            "divide_factor": Field(number(1), 25.0),
            "end_learning_rate": Field(number(), 1e-10),
            "phase_pct": Field(number(0, 1), 0.3),
            "anneal_strategy": Field(one_of(["cos", "linear"]), "cos"),
            "three_phase": Field(switch, False),
        },
        _one_cycle,
        warms_up_to="max_learning_rate",
    ),
    "Cyclic": Curve(
        {
            "base_learning_rate": Field(number()),
            "max_learning_rate": Field(number()),
            "step_size_up": Field(integer(1)),
            "step_size_down": Field(integer(1), None),
            "mode": Field(one_of(["triangular", "triangular2", "exp_range"]), "triangular"),
            "exp_gamma": Field(number(0, 1), 1.0),
            "scale_mode": IGNORED,
        },
        _cyclic,
    ),
    "ReduceOnPlateau": Curve({**_RATE, **plateau.KEYS}, _constant),
}
