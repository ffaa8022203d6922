"""The forms in which a matmul takes its operands: a narrow type, perhaps after scaling by a power of two."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from lossscale._util.types import FLOAT32

_FLOAT32 = jnp.finfo(FLOAT32)
_EXPONENT_BIAS = _FLOAT32.maxexp - 1


class Format(NamedTuple):
    """How an array is narrowed. A scaled one becomes a narrow array and an exponent, and is their product.

    Attributes:
        top: Scaling brings the largest finite magnitude just below `2**top`. None does not scale.
        is_probabilities: No magnitude exceeds one, and the largest is not far below, so nothing is measured.
        staged: It is first held in bfloat16, because measuring and scaling each read it. Float8 loses nothing by that.
        shared_over: The mesh axes whose shards must agree on the exponent, because they will be gathered.
    """

    dtype: np.dtype
    top: int | None = None
    is_probabilities: bool = False
    staged: bool = False
    shared_over: tuple[Any, ...] = ()

    @property
    def is_scaled(self) -> bool:
        return self.top is not None

    @property
    def part_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.dtype, np.dtype(np.int32)) if self.is_scaled else (self.dtype,)


E4M3 = Format(np.dtype(jnp.float8_e4m3fn), top=8)
E5M2 = Format(np.dtype(jnp.float8_e5m2), top=15, staged=True)

# Operands below one keep a sum of up to 65,504 products finite. A longer one gets a float32 result.
SCALED_FLOAT16 = Format(np.dtype(np.float16), top=0)


def pinned(array: Any) -> Any:
    """A half-precision array that stays one. Without this, XLA drops a cast down that a cast up follows."""
    return lax.reduce_precision(array, jnp.finfo(FLOAT32).nexp, jnp.finfo(array.dtype).nmant)


def narrow(form: Format, array: Any, separate_axes: Sequence[int] = ()) -> list[Any]:
    """The parts of an array in a format. Each index of the `separate_axes` gets an exponent of its own."""
    if not form.is_scaled:
        return [lax.convert_element_type(array, form.dtype)]
    if form.staged:
        array = pinned(array.astype(jnp.bfloat16))
    exponent = measure(form, array, separate_axes)
    others = [axis for axis in range(array.ndim) if axis not in separate_axes]
    return [scale(form, array, jnp.expand_dims(exponent, others) if separate_axes else exponent), exponent]


def measure(form: Format, array: Any, separate_axes: Sequence[int] = ()) -> Any:
    """The exponent for an array. An inf or NaN does not count, so it stays one and harms no other value."""
    assert form.top is not None
    if form.is_probabilities:
        return jnp.full([array.shape[axis] for axis in separate_axes], -form.top, jnp.int32)
    array = array.astype(FLOAT32)
    magnitudes = jnp.where(jnp.isfinite(array), jnp.abs(array), 0)
    largest = magnitudes.max([axis for axis in range(array.ndim) if axis not in separate_axes], initial=0)
    if form.shared_over:
        largest = lax.pmax(largest, form.shared_over)
    return (lax.bitcast_convert_type(largest, jnp.int32) >> _FLOAT32.nmant) - _EXPONENT_BIAS + 1 - form.top


def scale(form: Format, array: Any, exponent: Any) -> Any:
    return times_power_of_two(array.astype(FLOAT32), -exponent).astype(form.dtype)


def widen(array: Any, *exponents: Any) -> Any:
    """The float32 value of a narrow array, or of a product of narrow arrays, with these exponents."""
    array = array.astype(FLOAT32)
    return times_power_of_two(array, functools.reduce(jnp.add, exponents)) if exponents else array


def times_power_of_two(array: Any, exponent: Any) -> Any:
    """Exact unless the result leaves float32's range. It takes two factors, since one might leave that range itself."""
    exponent = jnp.clip(exponent, 2 * _FLOAT32.minexp, 2 * _EXPONENT_BIAS)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        array = array * power_of_two(part)
    return array


def power_of_two(exponent: Any) -> Any:
    """Zero below float32's range, and inf above it."""
    field = jnp.clip(exponent + _EXPONENT_BIAS, 0, 2 * _EXPONENT_BIAS + 1)
    return lax.bitcast_convert_type(field << _FLOAT32.nmant, FLOAT32)


def result_dtype(first: Format, second: Format, wanted: np.dtype, terms: Any) -> np.dtype:
    """`wanted`, or float32 if a sum of so many scaled products might not fit that."""
    if first.top is None or second.top is None:
        return wanted
    fits = isinstance(terms, int) and terms * 2.0 ** (first.top + second.top) <= float(jnp.finfo(wanted).max)
    return wanted if fits else FLOAT32
