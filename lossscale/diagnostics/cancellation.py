"""How much of a scalar result cancels in its last sums, as a mean of centred advantages does.

Such a result can be zero in truth, and then ordinary rounding of its terms is any multiple of it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lossscale._jax import primitives
from lossscale.diagnostics.programs import GradientProgram, Outcome
from lossscale.diagnostics.replay import Noted, Replay, Site

# A shorter sum is a formula, such as x² + y² - 2xy, and one that cancels is a fault.
_FEWEST_TERMS = 16
_ADD_UP = primitives.COPIES | {"add", "add_any", "sub", "neg", "convert_element_type"}


class _Note(NamedTuple):
    array: Any
    cancelled: float = 0.0


def cancelled_sizes(program: GradientProgram) -> Outcome:
    """For each result, the size that it would have if the terms that cancel had random signs. Zero for arrays."""
    one = jnp.float32(1)
    results = Replay(_observe, widened=False).run(program.jaxpr, [Noted(one, _Note(one))])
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
