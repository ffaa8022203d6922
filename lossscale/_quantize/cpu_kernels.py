"""Matmuls and convolutions in the forms that reach a CPU's bfloat16 and int8 instructions."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from lossscale._jax import jaxprs
from lossscale._util.types import BFLOAT16, FLOAT32

# With fewer channels or more copies of an image, making its patches costs more than the faster matmul saves.
_FEWEST_CHANNELS = 32
_MOST_COPIES = 5


def dot(equation: Any, left: Any, right: Any) -> Any:
    """Any dot as a plain batch of matmuls."""
    if not _is_whole(equation):
        return jaxprs.bind(equation, [left, right])[0]
    (summed, batch), result = equation.params["dimension_numbers"], equation.outvars[0].aval
    left, right = (_as_matrices(x, batch[side], summed[side]) for side, x in enumerate((left, right)))
    is_in_order = equation.invars[1].aval.ndim - 1 in summed[1]
    found = _matmul(left, right, transposes_right=True) if is_in_order else _matmul(left, right.mT)
    return found.reshape(result.shape).astype(result.dtype)


def _as_matrices(array: Any, batch: Sequence[int], summed: Sequence[int]) -> Any:
    free = [axis for axis in range(array.ndim) if axis not in (*batch, *summed)]
    depth = math.prod(array.shape[axis] for axis in summed)
    return array.transpose(*batch, *free, *summed).reshape(*(array.shape[axis] for axis in batch), -1, depth)


def _matmul(left: Any, right: Any, *, transposes_right: bool = False) -> Any:
    """JAX 0.10 has fast kernels only for a 32-bit result and a left operand that contracts its last axis.

    Reversing the sum keeps XLA from folding a transposition into the matmul, which would be slow or fail to run.
    """
    batch, summed = tuple(range(left.ndim - 2)), (left.ndim - 1, right.ndim - (1 if transposes_right else 2))
    numbers = ((summed[0],), (summed[1],)), (batch, batch)
    dtype = FLOAT32 if left.dtype == BFLOAT16 else jnp.int32
    return lax.dot_general(jnp.flip(left, summed[0]), jnp.flip(right, summed[1]), numbers, preferred_element_type=dtype)


def _is_whole(equation: Any) -> bool:
    """Whether a matmul's arrays have known sizes, are not empty, and are not split over explicit mesh axes."""
    avals = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return all(isinstance(aval.size, int) and aval.size and not aval.sharding.mesh.explicit_axes for aval in avals)


class _Grid(NamedTuple):
    """Evenly spaced pixels: for each spatial axis, how many there are and how far apart."""

    counts: tuple[int, ...]
    steps: tuple[int, ...]


class _Patches(NamedTuple):
    """A row for each place in each image, which holds the channels at each of some offsets from that place.

    Attributes:
        shifts: The offsets along the first spatial axis that are not copied, but shifted after or beside the matmul.
    """

    offsets: _Grid
    places: _Grid
    shifts: tuple[int, ...]

    @classmethod
    def of(cls, offsets: _Grid, places: _Grid) -> "_Patches":
        if len(places.counts) < 2 or places.steps[0] > 1:
            return cls(offsets, places, (0,))
        shifts = tuple(index * offsets.steps[0] for index in range(offsets.counts[0]))
        taller = places._replace(counts=(places.counts[0] + shifts[-1], *places.counts[1:]))
        return cls(offsets._replace(counts=(1, *offsets.counts[1:])), taller, shifts)

    def take(self, images: Any, padding: Sequence[tuple[int, int]]) -> Any:
        """From images whose channels come last. XLA would widen bfloat16 to move it, so this moves its bits."""
        padded = lax.pad(_bits(images), np.uint16(0), [(*edges, 0) for edges in ((0, 0), *padding, (0, 0))])
        spans = (np.array(self.places.counts) - 1) * self.places.steps + 1
        starts = (np.array(x) * self.offsets.steps for x in itertools.product(*map(range, self.offsets.counts)))
        copies = [padded[:, *map(slice, start, start + spans, self.places.steps)] for start in starts]
        return _as_rows(copies)


def _bits(array: Any) -> Any:
    return lax.bitcast_convert_type(array, jnp.uint16)


def _as_rows(copies: Sequence[Any]) -> Any:
    joined = lax.bitcast_convert_type(jnp.concatenate(copies, -1), BFLOAT16)
    return joined.reshape(-1, joined.shape[-1])


def convolution(equation: Any, images: Any, kernel: Any) -> Any:
    """One matmul over patches, since XLA widens a bfloat16 convolution. Where that would not pay, it stays as it is."""
    params, result = equation.params, equation.outvars[0].aval
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    is_plain = {params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]} == {1}
    has_window = images.ndim > 2
    if not (is_plain and has_window and _is_whole(equation)):
        return jaxprs.bind(equation, [images, kernel])[0]
    window = _Grid(tuple(kernel.shape[axis] for axis in kernel_axes[2:]), params["rhs_dilation"])
    positions = _Grid(tuple(result.shape[axis] for axis in result_axes[2:]), params["window_strides"])
    # A weight's gradient has few positions and a window as large as an image. Its batch axis holds the channels.
    is_gradient = math.prod(window.counts) > math.prod(positions.counts)
    patches = _Patches.of(positions, window) if is_gradient else _Patches.of(window, positions)
    first, channels = (image_axes[1], image_axes[0]) if is_gradient else image_axes[:2]
    is_thin = min(images.shape[channels], kernel.shape[kernel_axes[0]]) < _FEWEST_CHANNELS
    if is_thin or max(math.prod(patches.offsets.counts), len(patches.shifts)) > _MOST_COPIES:
        return jaxprs.bind(equation, [images, kernel])[0]
    rows = patches.take(images.transpose(first, *image_axes[2:], channels), params["padding"])
    multiply = _over_window if is_gradient else _at_each_position
    found = multiply(patches, rows, kernel.transpose(kernel_axes), positions.counts)
    return found.astype(result.dtype).transpose(np.argsort(result_axes))


def _at_each_position(patches: _Patches, rows: Any, kernel: Any, positions: Sequence[int]) -> Any:
    """The kernel's axes are its results, inputs and window. The result's are the batch, those results and positions."""
    features, count = len(kernel), len(patches.shifts)
    matrix = jnp.moveaxis(kernel, (1, 0), (-2, -1)).reshape(count, -1, features).swapaxes(0, 1)
    is_joined = math.prod(patches.offsets.counts) > 1  # XLA cannot fold that, so it needs no reversing
    multiply = functools.partial(jnp.matmul, preferred_element_type=FLOAT32) if is_joined else _matmul
    product = multiply(rows, matrix.reshape(-1, count * features))
    product = product.reshape(-1, *patches.places.counts, count, features)
    terms = [product[:, shift : shift + positions[0], ..., index, :] for index, shift in enumerate(patches.shifts)]
    return jnp.moveaxis(sum(terms[1:], terms[0]), -1, 1)


def _over_window(patches: _Patches, rows: Any, kernel: Any, positions: Sequence[int]) -> Any:
    """As `_at_each_position`, where the rows are the places of the window."""
    features, bits, last = len(kernel), _bits(jnp.moveaxis(kernel, 0, -1)), patches.shifts[-1]
    unpadded = [(0, 0)] * (kernel.ndim - 2)
    matrix = _as_rows([jnp.pad(bits, [(0, 0), (shift, last - shift), *unpadded]) for shift in patches.shifts])
    product = _matmul(matrix.T, rows)
    product = product.reshape(len(patches.shifts), features, math.prod(patches.offsets.counts), -1)
    return product.transpose(3, 1, 0, 2).reshape(-1, features, *positions)
