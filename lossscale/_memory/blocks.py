"""The int8 format of optimizer state, which is part of the checkpoint format.

A code c stands for sign(c) * c**4 * 2**(e - 127), with one uint8 exponent e for each small block of the array. The
fourth power spans eight decades, which a second moment needs. A scale that is a power of two seldom changes, so a value
that does not move is seldom rounded again. The code -128 stands for a value that was not finite.

The exponents have one axis for each axis of the codes, and the two shapes alone say where the blocks are. A shard of
the codes and the same shard of the exponents are therefore a valid pair, as `shard_map` needs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from lossscale._memory.rounding import NOISE_BITS, Key, draw

Shape = tuple[int, ...]

_SMALLEST_BLOCK = 12
_NOT_FINITE = -128
_LARGEST = np.float32(2.0**127)  # so that rounding up cannot overflow
_TOP_BITS = np.float32(127**4).view(np.int32)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LOWEST_EXPONENT = np.uint8(1)


def exponent_shape(shape: Shape) -> Shape:
    """The number of blocks along each axis, chosen so that no block straddles two of eight shards where possible.

    Blocks run along the last axis. If an eighth of that axis is too short, they take in earlier axes as well.
    """
    for shards in (8, 4, 2, 1):
        counts, wanted = [], _SMALLEST_BLOCK
        for size in reversed(shape):
            counts.append(_block_count(size, wanted, shards))
            wanted = math.ceil(wanted * counts[-1] / size)
        if wanted == 1:
            break
    return tuple(reversed(counts))


def _block_count(size: int, wanted: int, shards: int) -> int:
    """Halves an axis while its parts keep the `wanted` length, and then cuts up any part that is still long."""
    if wanted == 1:
        return size
    parts = math.gcd(size, shards)
    while size % (2 * parts) == 0 and size // (2 * parts) >= wanted:
        parts *= 2
    part = size // parts
    return parts if part <= 4 * wanted else parts * math.ceil(part / (2 * wanted))


def exponent_sharding(counts: Shape, sharding: Any) -> Any:
    """The codes' sharding, less any mesh axis among which the blocks cannot be divided evenly."""
    if not isinstance(sharding, NamedSharding):
        return sharding

    def if_divisible(names: Any, count: int) -> Any:
        listed = names if isinstance(names, tuple) else (names,)
        return names if names and count % math.prod(sharding.mesh.shape[name] for name in listed) == 0 else None

    return sharding.update(spec=PartitionSpec(*map(if_divisible, sharding.spec, counts)))


@functools.partial(jax.jit, static_argnums=1)
def encode(values: jax.Array, counts: Shape, key: Key) -> tuple[jax.Array, jax.Array]:
    """The codes of float32 values, and exponents of shape `counts`. Rounding has no bias, but only zero gives zero."""
    finite = jnp.isfinite(values)
    sizes = jnp.where(finite, jnp.minimum(jnp.abs(values), _LARGEST), 0)
    sharding = exponent_sharding(counts, jax.typeof(values).sharding)
    # The bits of floats are in the order of their values, so this is the bias plus ceil(log2(sizes / 127**4)).
    needed = _EXPONENT_BIAS - ((_TOP_BITS - lax.bitcast_convert_type(sizes, jnp.int32)) >> _MANTISSA_BITS)
    needed = jnp.maximum(needed, int(_LOWEST_EXPONENT)).astype(jnp.uint8)
    exponents = _placed(functools.partial(_block_maxima, counts=counts), needed, sharding)
    scaled = sizes * _power_of_two(2 * _EXPONENT_BIAS - _spread(exponents, values))
    low = jnp.floor(jnp.sqrt(jnp.sqrt(scaled)))
    # The odds come from the values and not from their roots, whose rounding would be biased upwards.
    threshold = (draw(key, values).astype(jnp.float32) + 0.5) * 2.0**-NOISE_BITS
    goes_up = scaled - _fourth_power(low) > threshold * (_fourth_power(low + 1) - _fourth_power(low))
    codes = jnp.where(sizes > 0, jnp.clip(jnp.where(goes_up, low + 1, low), 1, 127), 0)
    return jnp.where(finite, jnp.where(values < 0, -codes, codes), _NOT_FINITE).astype(jnp.int8), exponents


@jax.jit
def decode(codes: jax.Array, exponents: jax.Array) -> jax.Array:
    # The more operations there are here, the more often XLA writes moments out in float32 rather than decode twice.
    roots = codes.astype(jnp.float32)
    values = (roots * jnp.abs(roots)) * (roots * roots) * _power_of_two(_spread(exponents, roots))
    return jnp.where(codes == _NOT_FINITE, jnp.inf, values)


def _fourth_power(x: jax.Array) -> jax.Array:
    return (x * x) * (x * x)


def _power_of_two(exponents: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(exponents.astype(jnp.int32) << _MANTISSA_BITS, jnp.float32)


class _Views(NamedTuple):
    """Three shapes for one array, each with two axes for each of its own.

    An axis of n elements and b blocks has gcd(n, b) equal parts. Each part is padded to a whole number of blocks.
    """

    in_parts: list[int]
    in_padded_parts: list[int]
    in_blocks: list[int]


def _views(shape: Sequence[int], counts: Sequence[int]) -> _Views:
    views = _Views([], [], [])
    for size, count in zip(shape, counts, strict=True):
        parts, length = math.gcd(size, count), math.ceil(size / count)
        views.in_parts.extend((parts, size // parts))
        views.in_padded_parts.extend((parts, count // parts * length))
        views.in_blocks.extend((count, length))
    return views


def _block_maxima(needed: jax.Array, counts: Shape) -> jax.Array:
    parts, padded, blocks = _views(needed.shape, counts)
    if parts != padded:
        widths = [(0, full - used, 0) for full, used in zip(padded, parts, strict=True)]
        needed = lax.pad(needed.reshape(parts), _LOWEST_EXPONENT, widths)
    return needed.reshape(blocks).max(axis=range(1, len(blocks), 2))


def _spread(exponents: jax.Array, like: jax.Array) -> jax.Array:
    """Each element's exponent."""
    return _placed(functools.partial(_repeat, shape=like.shape), exponents, jax.typeof(like).sharding)


def _repeat(exponents: jax.Array, shape: Shape) -> jax.Array:
    parts, padded, blocks = _views(shape, exponents.shape)
    repeated = lax.broadcast_in_dim(exponents, blocks, range(0, len(blocks), 2))
    if parts != padded:
        repeated = repeated.reshape(padded)[tuple(map(slice, parts))]
    return repeated.reshape(shape)


def _placed(fn: Callable[[jax.Array], jax.Array], array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """`fn(array)` with this sharding. On a mesh with explicit axes, the compiler is left to shard the reshapes."""
    if not any(sharding.spec):
        return fn(array)
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.auto_axes(fn, axes=sharding.mesh.explicit_axes, out_sharding=sharding.spec)(array)
