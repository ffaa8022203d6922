"""An `lr` section as an optax schedule: the counter, the warm-up, then the named curve."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lossscale._jax.frames import warn
from lossscale.config import fields
from lossscale.config.curves import CURVES, Clock, Curve
from lossscale.config.fields import IGNORED, ConfigError, Field, integer, number, switch
from lossscale.config.plateau import reduce_on_plateau

Factories = Mapping[str, Callable[..., Any]]

_COMMON_KEYS = {
    "name": IGNORED,
    "warmup_epoch": Field(number(0, 2**30), 0.0),
    "warmup_start_lr": Field(number(), 0.0),
    "by_epoch": Field(switch, False),
    "last_epoch": Field(integer(-1), -1),
    **dict.fromkeys(["epochs", "step_each_epoch", "verbose"], IGNORED),
}


class Run(NamedTuple):
    """The length of training."""

    epochs: int
    steps_per_epoch: int

    @classmethod
    def of(cls, epochs: Any, steps_per_epoch: Any) -> "Run":
        run = cls(integer(1)(epochs, "epochs"), integer(1)(steps_per_epoch, "steps_per_epoch"))
        if run.epochs * run.steps_per_epoch > 2**30:
            raise ConfigError(f"epochs: {epochs} epochs of {steps_per_epoch} steps exceed 2**30 steps. Use fewer.")
        return run


def build_schedule(
    lr_config: Mapping[str, Any] | float | str, epochs: int, steps_per_epoch: int, *, schedules: Factories | None = None
) -> optax.Schedule:
    """The schedule of an `lr` section: a function from the step, counted from 0, to the learning rate.

    For ReduceOnPlateau it is the rate before any reduction; `build_optimizer` adds the reductions.

    Args:
        lr_config: The section, a number for a constant, or a file or `Optimizer` section that holds one `lr`.
        epochs: The length of the run.
        steps_per_epoch: Optimizer steps in an epoch.
        schedules: Your own schedules by name. Each is called with its keys, and with `epochs` and
            `steps_per_epoch` if it has such parameters, and returns an optax schedule.

    Returns:
        A function from a step, or an array of steps, to float32 rates. It can be called under `jit`.

    Raises:
        ConfigError: If a key is unknown or missing, or has a value that cannot be used.

    Examples:
        >>> schedule = build_schedule({"name": "Cosine", "learning_rate": "1e-1", "warmup_epoch": 1}, 3, 10)
        >>> [round(float(schedule(step)), 3) for step in (0, 5, 10, 20, 30)]
        [0.0, 0.05, 0.1, 0.05, 0.0]
    """
    section: Any = lr_config
    path = "lr"
    for key, inner_path in (("Optimizer", "Optimizer"), ("lr", "Optimizer.lr")):
        if fields.has_key(section, key):
            section, path = fields.lookup(section, key, path), inner_path
    return read_schedule(section, path, Run.of(epochs, steps_per_epoch), schedules or {})[0]


def read_schedule(
    section: Any, path: str, run: Run, custom: Factories
) -> tuple[optax.Schedule, list[optax.GradientTransformation]]:
    """The schedule, and the links that must follow its optimizer."""
    if isinstance(section, str | int | float):
        section = {"learning_rate": number()(section, path)}
    name = fields.lookup(fields.as_mapping(section, path), "name", path)
    name = fields.one_of([*CURVES, *custom])("Constant" if name is None else name, f"{path}.name")
    curve = _custom_curve(custom[name], section, run) if name in custom else CURVES[name]
    keys = SimpleNamespace(**fields.read(section, path, {**curve.keys, **_COMMON_KEYS}))
    ticks_per_epoch = 1 if keys.by_epoch else run.steps_per_epoch
    if keys.warmup_epoch > run.epochs:
        warn(
            f"{path}.warmup_epoch: a warm-up of {keys.warmup_epoch:g} epochs is longer than the run, so it is cut to "
            f"{run.epochs} and the rate never decays. Shorten it, or train for more epochs."
        )
    warmup = min(keys.warmup_epoch, run.epochs) * ticks_per_epoch
    if not keys.by_epoch or warmup == round(warmup):
        warmup = round(warmup)
    after_warmup = curve.build(keys, Clock(run.epochs, ticks_per_epoch, run.epochs * ticks_per_epoch - warmup, path))

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(step)
        if curve is CURVES["Cosine"]:  # it would rise again after the run
            step = jnp.minimum(step, run.epochs * run.steps_per_epoch)
        tick = (step // run.steps_per_epoch if keys.by_epoch else step) + (keys.last_epoch + 1)
        rate = after_warmup(jnp.maximum(tick - warmup, 0))
        if warmup:
            top = getattr(keys, curve.warms_up_to) if curve.warms_up_to else after_warmup(0)
            rising = keys.warmup_start_lr + (top - keys.warmup_start_lr) * (tick / warmup)
            rate = jnp.where(tick < warmup, rising, rate)
        return jnp.broadcast_to(jnp.asarray(rate, jnp.float32), step.shape)

    return schedule, [reduce_on_plateau(keys, run.steps_per_epoch)] if curve is CURVES["ReduceOnPlateau"] else []


def _custom_curve(factory: Callable[..., Any], section: Mapping[Any, Any], run: Run) -> Curve:
    schema = fields.schema_of(factory, section, supplied={*_COMMON_KEYS, *Run._fields})
    lengths = {name: value for name, value in run._asdict().items() if name in inspect.signature(factory).parameters}
    return Curve(schema, lambda keys, _: factory(**{name: getattr(keys, name) for name in schema}, **lengths))
