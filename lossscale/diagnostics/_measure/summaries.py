"""Statistics of an array, computed on its device: extremes, error norms, underflow counts and a histogram."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lossscale._util.trees import is_inexact_array, widen
from lossscale.diagnostics.comparison import Distance

# Histogram bin i counts magnitudes from 2**EXPONENTS[i] up to twice that.
EXPONENTS = np.arange(-127, 129)
_HISTOGRAM_SAMPLE = 2**18
_PADDED_SIZES = (2**10, 2**16)
# Counts, indices and coordinates are multiples of this, and float32 adds them up exactly. Learned values are not.
_GRID = 1 / 16
# A mask is at least 2**9, and its exponent lies this far above that of the next smaller value.
_MASK_EXPONENT, _MASK_GAP = 9, 4


class Extremes(NamedTuple):
    """The extremes of an array's finite values, and which non-finite ones it holds."""

    lowest: float
    highest: float
    nan: bool
    minus_inf: bool
    other_inf: bool

    @property
    def largest(self) -> float:
        return max(0.0, -self.lowest, self.highest)

    @property
    def finite(self) -> bool:
        return not (self.nan or self.minus_inf or self.other_inf)


def extremes(array: Any) -> Extremes:
    lowest, highest, *flags = np.asarray(_extremes(_padded(array))).tolist()
    return Extremes(lowest, highest, *map(bool, flags))


@jax.jit
def _extremes(array: jax.Array) -> jax.Array:
    x = _gathered(jnp.abs(array) if jnp.iscomplexobj(array) else widen(array))
    finite = jnp.where(jnp.isfinite(x), x, 0)
    flags = [flag.astype(x.dtype) for flag in (jnp.isnan(x), jnp.isneginf(x), jnp.isposinf(x))]
    return _reduce_together(lax.max, [-finite, finite, *flags]).at[0].multiply(-1)


def _padded(array: Any) -> Any:
    """A small array in one of a few sizes, so that a summary is not compiled for each shape. Zeros change none."""
    size = next((size for size in _PADDED_SIZES if np.size(array) <= size), None)
    if size is None or not getattr(array, "is_fully_addressable", True):
        return array
    values = np.asarray(array).ravel()
    return np.concatenate([values, np.zeros(size - values.size, values.dtype)])


def _reduce_together(
    operation: Callable[..., jax.Array], arrays: Sequence[jax.Array], axes: Sequence[int] | None = None
) -> jax.Array:
    """Reduces each array from zero in one pass, which a CPU runs about 30 times faster than a pass for each."""
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    axes = range(arrays[0].ndim) if axes is None else axes
    return jnp.stack(lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(operation, a, b)), axes))


def _gathered(array: jax.Array) -> jax.Array:
    """`array` replicated if its mesh is explicit, where sampling and joint reductions have no sharding rule."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def distance(actual: Any, exact: Any) -> Distance:
    figures = jax.device_get(_distance(_padded(actual), _padded(exact)))
    largest, unit, squared_difference, squared_norm, changed, fractions = map(float, figures)
    is_whole = not fractions and largest < 2**24
    return Distance(unit * math.sqrt(squared_difference), unit * math.sqrt(squared_norm), int(changed), is_whole)


@jax.jit
def _distance(actual: jax.Array, exact: jax.Array) -> tuple[jax.Array, ...]:
    actual, exact = (_gathered(jnp.atleast_1d(widen(x))) for x in (actual, exact))
    differs = (actual != exact) & ((actual == actual) | (exact == exact))  # two NaNs agree
    actual, exact = (x.astype(x.dtype if is_inexact_array(x) else jnp.float32) for x in (actual, exact))
    size = jnp.abs(jnp.where(jnp.isfinite(exact), exact, 0))
    largest, _ = _reduce_together(lax.max, [size, differs.astype(size.dtype)])
    unit = jnp.where(largest > 0, largest, 1)  # so that no square leaves float32's range
    gap = jnp.where(differs, jnp.abs(actual - exact), 0)
    terms = [jnp.square(gap / unit), jnp.square(size / unit), differs, size != jnp.floor(size)]
    # Row by row, since one running float32 sum would lose a large array's later values.
    by_row = _reduce_together(lax.add, [term.astype(size.dtype) for term in terms], axes=[size.ndim - 1])
    return largest, unit, *by_row.reshape(len(terms), -1).sum(1)


def layers(array: Any, axes: Sequence[int]) -> Iterator[tuple[str, Any]]:
    """Each layer of a stack, with its index as Python writes it, such as "[:, 2]"."""
    array = _gathered(jnp.asarray(array))
    for index in np.ndindex(*(array.shape[axis] for axis in axes)):
        chosen, layer = dict(zip(axes, index, strict=True)), array
        for axis, position in chosen.items():
            layer = lax.dynamic_index_in_dim(layer, position, axis)
        yield f"[{', '.join(str(chosen.get(axis, ':')) for axis in range(max(axes) + 1))}]", layer


def distance_beside_masks(actual: Any, exact: Any) -> Distance:
    """Like `distance`, but a few huge values, such as a mask of -1e9, cannot hide the error of the others.

    Wherever a gap in the magnitudes has huge values of one sign above it, the values below it are judged alone too.
    """
    if not jnp.issubdtype(exact.dtype, jnp.floating) or extremes(exact).largest < 2**_MASK_EXPONENT:
        return distance(actual, exact)
    actual, exact = (_gathered(jnp.asarray(widen(x))) for x in (actual, exact))
    size = jnp.abs(jnp.where(jnp.isfinite(exact), exact, 0))
    exponents = jnp.frexp(jnp.where(size > 0, size, size.max()))[1] - 1
    present = EXPONENTS[np.asarray(jnp.bincount(exponents.ravel() - EXPONENTS[0], length=len(EXPONENTS))) > 0]
    gaps = [high for low, high in itertools.pairwise(present) if high >= max(_MASK_EXPONENT, low + _MASK_GAP)]
    masks = [size >= 2.0 ** int(high) for high in gaps]
    masks = [mask for mask in masks if not ((mask & (exact > 0)).any() and (mask & (exact < 0)).any())]
    if masks:  # a mask that is each type's lowest number differs between the runs, and masks all the same
        actual = jnp.where((exact <= -1e9) & (actual <= -1e4), exact, actual)
    parts = [distance(jnp.where(mask, 0, actual), jnp.where(mask, 0, exact)) for mask in masks]
    whole = distance(actual, exact)
    return max([whole, *parts], key=lambda part: part.error)._replace(changed=whole.changed, is_whole=whole.is_whole)


class Exactness(NamedTuple):
    """Whether an array holds only multiples of 1/16, as counts do, and whether half precision would round one."""

    on_grid: bool = False
    is_rounded: bool = False


class Limits(NamedTuple):
    """Magnitudes round to zero up to `flush`, are subnormal below `normal` and round to inf from `overflow`."""

    flush: float
    normal: float
    overflow: float

    @classmethod
    def of(cls, dtype: Any, scale: float = 1.0) -> "Limits":
        """The limits for values that will be multiplied by `scale`."""
        if np.dtype(dtype) == np.int8:
            return cls(0.5 / scale, 0.5 / scale, 127.5 / scale)
        info = jnp.finfo(dtype)
        overflow = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)  # half a step beyond the largest
        return cls(float(info.smallest_subnormal) / 2 / scale, float(info.tiny) / scale, overflow / scale)


def is_eight_bit(dtype: Any) -> bool:
    return jnp.dtype(dtype).itemsize == 1


def narrowness(dtype: Any) -> int:
    """Ranks types by how little range they have: float32, bfloat16, float16, and then all 8-bit types."""
    return 3 if is_eight_bit(dtype) else {"bfloat16": 1, "float16": 2}.get(jnp.dtype(dtype).name, 0)


@dataclasses.dataclass
class Tally:
    """Counts over the values of one module in one pass. Only those in the type with the least range are counted."""

    dtype: str = "float32"
    largest: float = 0.0
    nonzero: int = 0
    flushed: int = 0
    subnormal: int = 0
    overflowed: int = 0
    histogram: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(EXPONENTS)))

    def share(self, count: int) -> float:
        return count / max(self.nonzero, 1)

    def add_wide(self, largest: float) -> None:
        if self.dtype == "float32":
            self.largest = max(self.largest, largest)

    def add_narrow(self, array: Any, dtype: Any, limits: Limits, largest: float) -> Exactness:
        """Counts float32 values that are about to be rounded to `dtype`."""
        bounds = np.minimum(limits, np.finfo(np.float32).max).astype(np.float32)
        stride = array.size // _HISTOGRAM_SAMPLE + 1
        mantissa_bits = 7 if dtype == np.int8 else jnp.finfo(dtype).nmant
        counts, histogram = jax.device_get(_census(_padded(array), bounds, stride, mantissa_bits))
        nonzero, flushed, subnormal, overflowed, off_grid, rounded = counts.tolist()
        if narrowness(dtype) > narrowness(self.dtype):
            vars(self).update(vars(Tally(dtype.name)))
        if narrowness(dtype) == narrowness(self.dtype):
            self.dtype, self.largest = dtype.name, max(self.largest, largest)
            self.nonzero += nonzero
            self.flushed += flushed
            self.subnormal += subnormal
            self.overflowed += overflowed
            self.histogram += histogram * (nonzero / max(histogram.sum(), 1))
        return Exactness(not off_grid, bool(rounded))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _census(array: jax.Array, limits: jax.Array, stride: int, mantissa_bits: int) -> tuple[jax.Array, jax.Array]:
    """Exact counts of non-zero, flushed, subnormal, overflowing, off-grid and rounded values; a sample's histogram."""
    size = _gathered(jnp.abs(jnp.where(jnp.isfinite(array), array, 0)))
    flush, normal, overflow = limits
    by_range = size > 0, (size > 0) & (size <= flush), (size > flush) & (size < normal), size >= overflow
    off_grid = (jnp.floor(size / _GRID) != size / _GRID) | (size >= 2**24)
    kinds = *by_range, off_grid, lax.reduce_precision(size, 8, mantissa_bits) != size
    sample = size.ravel()
    if stride > 1:  # an irrational step, since a regular one could keep meeting the same channel
        jitter = (np.arange(size.size // stride) * (5**0.5 - 1) / 2 % 1 * stride).astype(np.int32)
        sample = jnp.take_along_axis(sample[: jitter.size * stride].reshape(-1, stride), jitter[:, None], 1)[:, 0]
    exponent_bits = lax.bitcast_convert_type(sample, jnp.int32) >> 23
    histogram = jnp.zeros(len(EXPONENTS), jnp.int32).at[exponent_bits].add((sample > 0).astype(jnp.int32))
    return _reduce_together(lax.add, [kind.astype(jnp.int32) for kind in kinds]), histogram
