"""The float32 run, and how far another run is from it."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lossscale._jax import primitives
from lossscale.diagnostics._measure.programs import GradientProgram, Outcome
from lossscale.diagnostics._measure.replay import Noted, Replay, Site
from lossscale.diagnostics._measure.summaries import distance, distance_beside_masks, layers
from lossscale.diagnostics.comparison import Change, Distance, Errors, Tolerance, joint_error

# A gradient that moves this much when only float32's roundings change is zero in truth, as a bias before a norm's is.
_FLOAT32_NOISE = 0.003
# A result that moves by this share when each matmul changes in its last bits is zero in truth. Its values are then
# accepted while they stay negligible.
_NOISY_RESULT, _NEGLIGIBLE = 0.3, 0.01
_NUDGES = (2.0**-23, -(2.0**-23), 2.0**-22)
# A shorter sum is a formula, such as x² + y² - 2xy, and one that cancels is a fault.
_FEWEST_TERMS = 16
_ADD_UP = primitives.COPIES | {"add", "add_any", "sub", "neg", "convert_element_type"}


class Yardstick:
    """The float32 run, against which others are measured.

    Attributes:
        stacks: The axes that count the layers of each stacked parameter.
        left_narrow: The operations that could not run in float32.
    """

    def __init__(
        self, program: GradientProgram, tolerance: Tolerance, stacks: Mapping[str, Sequence[int]], scale: float = 1.0
    ) -> None:
        self.program, self.tolerance, self.stacks, self.scale = program, tolerance, stacks, scale
        self.left_narrow = list[Site]()
        self.exact = program.run(scale, left_narrow=self.left_narrow)

    def measure(self, outcome: Outcome) -> Errors:
        grads = {path: distance(outcome.grads[path], exact) for path, exact in self.exact.grads.items()}
        changes = {path: self._change(path, outcome.aux[path]) for path in self.exact.aux}
        loss = distance(outcome.loss, self.exact.loss)
        is_beyond = self.tolerance.loss < loss.error
        return Errors(
            self.tolerance,
            loss=loss.error,
            judged_loss=_error_beside(loss, self._cancelled.loss) if is_beyond else loss.error,
            gradient=joint_error(grads.values()),
            parameters={path: apart for path, apart in grads.items() if not self._is_zero_in_truth(path, apart)},
            aux={path: change for path, change in changes.items() if change},
            layers=[(name, x) for name, x in self._layer_distances(outcome) if not self._is_zero_in_truth(name, x)],
        )

    def _layer_distances(self, outcome: Outcome) -> Iterator[tuple[str, Distance]]:
        for path, axes in self.stacks.items():
            both = layers(outcome.grads[path], axes), layers(self.exact.grads[path], axes)
            for (index, actual), (_, exact) in zip(*both, strict=True):
                yield f"{path or 'the parameter'}{index}", distance(actual, exact)

    def _is_zero_in_truth(self, path: str, apart: Distance) -> bool:
        return apart.norm == 0 or (apart.error > self.tolerance.gradient and path in self._noisy_paths)

    @functools.cached_property
    def _noisy_paths(self) -> set[str]:
        # A scale that is no power of two changes every rounding of the backward pass, and nothing else.
        again = self.program.run(self.scale * 0.7)
        whole = [(path, distance(again.grads[path], exact)) for path, exact in self.exact.grads.items()]
        return {name for name, apart in (*whole, *self._layer_distances(again)) if apart.error > _FLOAT32_NOISE}

    @functools.cached_property
    def _noisy_results(self) -> set[str]:
        """The auxiliary results that are only rounding error in float32 too, such as the mean after a norm."""
        runs = (self.program.run(self.scale, nudge=nudge).aux for nudge in _NUDGES)
        return {
            path for run in runs for path, x in run.items() if distance(x, self.exact.aux[path]).error > _NOISY_RESULT
        }

    @functools.cached_property
    def _cancelled(self) -> Outcome:
        return _cancelled_sizes(self.program)

    def _change(self, path: str, value: Any) -> Change | None:
        exact = self.exact.aux[path]
        apart, size = distance_beside_masks(value, exact), jnp.size(exact)
        if not apart.changed:
            return None
        is_integer = not jnp.issubdtype(exact.dtype, jnp.inexact) or (apart.is_whole and apart.norm > 0)
        matters = is_integer or not self._is_ordinary_rounding(path, apart, size)
        return Change(apart.changed, size, apart.error, is_integer) if matters else None

    def _is_ordinary_rounding(self, path: str, apart: Distance, size: int) -> bool:
        if apart.error <= self.tolerance.gradient:
            return True
        if size == 1 and _error_beside(apart, self._cancelled.aux[path]) <= self.tolerance.gradient:
            return True
        return apart.difference < _NEGLIGIBLE * math.sqrt(size) and path in self._noisy_results


def _error_beside(apart: Distance, cancelled: float) -> float:
    return apart._replace(norm=max(apart.norm, cancelled)).error


class _Note(NamedTuple):
    array: Any
    cancelled: float = 0.0


def _cancelled_sizes(program: GradientProgram) -> Outcome:
    """For each scalar result that is a sum of terms which cancel, a size against which to judge its error.

    A mean of centred advantages is zero in exact arithmetic, so its relative error means nothing. The size given here
    is what the sum would be if its terms had random signs. It is zero for other results.
    """
    one = jnp.float32(1)
    results = Replay(_observe, program.widened).run(program.jaxpr, [Noted(one, _Note(one))])
    return program.outcome_of([result.note.cancelled for result in results])


def _observe(site: Site | None, dtype: Any, array: Any, operands: Sequence[_Note]) -> _Note:
    is_scalar = dtype is not None and jnp.issubdtype(dtype, jnp.floating) and np.size(array) == 1
    return _Note(array, _cancelled(site.primitive, array, operands) if site and is_scalar else 0.0)


def _cancelled(primitive: str, result: Any, operands: Sequence[_Note]) -> float:
    if primitive == "reduce_sum" and np.size(terms := operands[0].array) >= _FEWEST_TERMS:
        return (float(jnp.abs(terms).sum()) - _size(result)) / math.sqrt(np.size(terms))
    if not any(note.cancelled for note in operands):
        return 0.0
    if primitive in _ADD_UP or primitive == "reduce_sum":
        return sum(note.cancelled for note in operands)
    first, last = operands[0], operands[-1]
    if primitive == "mul":
        return first.cancelled * _size(last.array) + last.cancelled * _size(first.array)
    if primitive == "div" and _size(last.array):
        return first.cancelled / _size(last.array)
    return 0.0


def _size(scalar: Any) -> float:
    return float(abs(np.asarray(scalar).item()))
