"""How far a half-precision run is from the float32 one, and whether that is too far."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp

from lossscale._util.checks import real_setting
from lossscale.casting.policy import Float8Policy
from lossscale.casting.settings import Settings
from lossscale.diagnostics.cancellation import cancelled_sizes
from lossscale.diagnostics.programs import GradientProgram, Outcome
from lossscale.diagnostics.summaries import Distance, distance

# One parameter's gradient may be this many times a given tolerance off, up to a limit.
_PARAMETER_FACTOR = 4
_PARAMETER_LIMIT = 0.7
# A gradient that moves this much when only float32's roundings change is zero in truth, as a bias before a norm's is.
_FLOAT32_NOISE = 0.003
# What a changed integer, or a non-finite value, counts as in multiples of the tolerance.
_CHANGED_INTEGER, _NON_FINITE = 16.0, 1e6


class Tolerance(NamedTuple):
    """The relative errors that count as ordinary rounding."""

    loss: float
    gradient: float
    parameter: float
    is_default: bool = True

    @classmethod
    def of(cls, tolerance: Any, settings: Settings) -> "Tolerance":
        if tolerance is None:
            return _default_tolerance(settings)
        number = real_setting("tolerance", tolerance)
        if not number > 0:
            raise ValueError(f"tolerance must be a positive relative error, such as 0.05 for 5%, got {number:g}.")
        parameter = max(number, min(_PARAMETER_FACTOR * number, _PARAMETER_LIMIT))
        return cls(number, number, parameter, is_default=False)


def _default_tolerance(settings: Settings) -> Tolerance:
    """Above what sound models show, which the performance page lists."""
    policies = [settings.policy, *(policy for _, policy in settings.lists.overrides)]
    if any(isinstance(policy, Float8Policy) for policy in policies):
        return Tolerance(loss=0.05, gradient=0.5, parameter=0.7)
    if jnp.dtype(jnp.bfloat16) in settings.compute_dtypes:
        return Tolerance(loss=0.02, gradient=0.15, parameter=0.3)
    return Tolerance(loss=0.005, gradient=0.05, parameter=0.2)


class Change(NamedTuple):
    """An auxiliary result that differs from float32's.

    Attributes:
        changed: How many of its values differ.
        size: How many it has.
        error: Its relative L2 distance.
        is_integer: It holds whole numbers or booleans, so any difference counts.
    """

    changed: int
    size: int
    error: float
    is_integer: bool


@dataclasses.dataclass(frozen=True)
class Errors:
    """One run against float32's.

    Attributes:
        judged_loss: The loss's error, relative to the terms that cancel in it if those are larger than the loss.
        parameters: Leaves out those whose gradient is zero in truth.
    """

    tolerance: Tolerance
    loss: float
    judged_loss: float
    gradient: float
    parameters: dict[str, Distance]
    aux: dict[str, Change]

    @property
    def excess(self) -> float:
        """The largest error as a multiple of its tolerance."""
        return max(self._excesses().values())

    @property
    def worst(self) -> str:
        """That error in words."""
        excesses = self._excesses()
        return max(excesses, key=excesses.__getitem__)

    def _excesses(self) -> dict[str, float]:
        excesses = {
            f"the loss is {percent(self.loss)} off": self.judged_loss / self.tolerance.loss,
            f"the gradient is {percent(self.gradient)} off": self.gradient / self.tolerance.gradient,
        }
        for path, apart in self.parameters.items():
            words = f"the gradient of {path or 'the parameter'} is {percent(apart.error)} off"
            excesses[words] = apart.error / self.tolerance.parameter
        for path, change in self.aux.items():
            excess = _CHANGED_INTEGER if change.is_integer else change.error / self.tolerance.gradient
            excesses[describe_change(path, change)] = excess
        return {words: excess if excess < _NON_FINITE else _NON_FINITE for words, excess in excesses.items()}

    def by_module(self) -> dict[str, float]:
        members = collections.defaultdict(list)
        for path, apart in self.parameters.items():
            path = path.removeprefix("params/")
            members[path.rpartition("/")[0] or path].append(apart)
        return {module: _joint_error(distances) for module, distances in members.items()}


class Yardstick:
    """The float32 run, against which others are measured."""

    def __init__(self, program: GradientProgram, tolerance: Tolerance, scale: float = 1.0) -> None:
        self.program, self.tolerance, self.scale = program, tolerance, scale
        self.exact = program.run(scale)

    def measure(self, outcome: Outcome) -> Errors:
        grads = {path: distance(outcome.grads[path], exact) for path, exact in self.exact.grads.items()}
        changes = {path: self._change(path, outcome.aux[path]) for path in self.exact.aux}
        loss = distance(outcome.loss, self.exact.loss)
        is_beyond = self.tolerance.loss < loss.error
        return Errors(
            self.tolerance,
            loss=loss.error,
            judged_loss=_error_beside(loss, self._cancelled.loss) if is_beyond else loss.error,
            gradient=_joint_error(grads.values()),
            parameters={path: apart for path, apart in grads.items() if not self._is_zero_in_truth(path, apart)},
            aux={path: change for path, change in changes.items() if change},
        )

    def _is_zero_in_truth(self, path: str, apart: Distance) -> bool:
        return apart.norm == 0 or (apart.error > self.tolerance.gradient and path in self._noisy_paths)

    @functools.cached_property
    def _noisy_paths(self) -> set[str]:
        # A scale that is no power of two changes every rounding of the backward pass, and nothing else.
        again = self.program.run(self.scale * 0.7).grads
        return {path for path, exact in self.exact.grads.items() if distance(again[path], exact).error > _FLOAT32_NOISE}

    @functools.cached_property
    def _cancelled(self) -> Outcome:
        return cancelled_sizes(self.program)

    def _change(self, path: str, value: Any) -> Change | None:
        exact = self.exact.aux[path]
        apart, size = distance(value, exact), jnp.size(exact)
        if not apart.changed:
            return None
        is_integer = not jnp.issubdtype(exact.dtype, jnp.inexact) or (apart.is_whole and apart.norm > 0)
        matters = is_integer or not self._is_ordinary_rounding(path, apart, size)
        return Change(apart.changed, size, apart.error, is_integer) if matters else None

    def _is_ordinary_rounding(self, path: str, apart: Distance, size: int) -> bool:
        # Such as the mean of a normalised value, where both runs give only their own rounding error.
        is_zero_in_truth = apart.error > 100 and apart.difference < 0.01 * math.sqrt(size)
        if apart.error <= self.tolerance.gradient or is_zero_in_truth:
            return True
        return size == 1 and _error_beside(apart, self._cancelled.aux[path]) <= self.tolerance.gradient


def _error_beside(apart: Distance, cancelled: float) -> float:
    return apart._replace(norm=max(apart.norm, cancelled)).error


def _joint_error(distances: Iterable[Distance]) -> float:
    listed = list(distances)
    return Distance(math.hypot(*(x.difference for x in listed)), math.hypot(*(x.norm for x in listed))).error


def describe_change(path: str, change: Change) -> str:
    name = f"aux/{path}" if path else "aux"
    if change.is_integer:
        return f"{name} changes in {change.changed} of {change.size} values"
    return f"{name} is {percent(change.error)} off"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "infinitely far"
    return "<0.01%" if 0 < share < 1e-4 else f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
