"""One read of a list of arrays, in the form that suits each back end: are they finite, and how large are they?

Nothing here does arithmetic on a non-finite value. Fast math may fold such arithmetic away, and `checkify` reports it.
"""

import collections
import functools
import operator
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from lossscale._shards import layout_key

Groups = Sequence[Sequence[jax.Array]]

# Leaves of one shape that a GPU or TPU kernel reads together. More made the TPU compiler move more bytes.
_BATCH = 6
# The same for a CPU, where longer chains are slower to compile and to run.
_CPU_BATCH = 16

# Magnitudes of float32 are ordered like their bits, whose exponent starts at bit 23 and is biased by 127.
_WITHOUT_SIGN = 2**31 - 1
_INFINITY_BITS = 255 << 23
# The square of this norm is the first that float32 cannot hold.
NORM_LIMIT = 2.0**64
_NORM_LIMIT_BITS = (127 + 64) << 23
# Values are made 2**20 times smaller before they are squared, so that no sum of finite ones overflows.
_SHRINK_EXPONENT = 20


@jax.jit
def are_finite(leaves: list[jax.Array]) -> jax.Array:
    if not leaves:
        return jnp.array(True)
    return lax.platform_dependent(_grouped(leaves), cpu=_check_by_bits, default=_check_by_flags)


@jax.jit
def finite_and_norm(leaves: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Whether the leaves are finite, and their L2 norm up to `NORM_LIMIT`. Values under 1e-13 count as zero."""
    if not leaves:
        return jnp.array(True), jnp.float32(0)
    shrunk_norm = lax.platform_dependent(
        _grouped(leaves),
        cpu=functools.partial(_shrunk_norm, batch_size=_CPU_BATCH),
        default=functools.partial(_shrunk_norm, batch_size=_BATCH),
    )
    bits = _magnitude_bits(shrunk_norm)
    restored = jnp.where(bits == 0, 0, jnp.minimum(bits, _NORM_LIMIT_BITS) + (_SHRINK_EXPONENT << 23))
    return bits < _INFINITY_BITS, _from_bits(jnp.minimum(restored, _NORM_LIMIT_BITS))


def _grouped(leaves: list[jax.Array]) -> Groups:
    groups: dict[Hashable, list[jax.Array]] = collections.defaultdict(list)
    for index, leaf in enumerate(lax.stop_gradient(leaves)):
        # Combining leaves that are sharded differently would move them between devices.
        layout = layout_key(leaf)
        parts = (leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,)
        groups[index if layout is None else (leaf.shape, leaf.dtype, layout)].extend(parts)
    return list(groups.values())


def _batches(groups: Groups, size: int) -> list[Sequence[jax.Array]]:
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _check_by_flags(groups: Groups) -> jax.Array:
    flags = [functools.reduce(operator.and_, map(jnp.isfinite, batch)).all() for batch in _batches(groups, _BATCH)]
    return functools.reduce(operator.and_, flags)


def _check_by_bits(groups: Groups) -> jax.Array:
    batches = _batches(groups, _CPU_BATCH)
    largest = [functools.reduce(lax.max, map(_magnitude_bits, batch)).max(initial=0) for batch in batches]
    # XLA deems a root too costly to repeat. Without it, XLA copies all these maxima into every select that uses
    # the flag, and compile time grows with the square of the leaves.
    return jnp.sqrt((functools.reduce(lax.max, largest) >= _INFINITY_BITS).astype(jnp.float32)) == 0


def _shrunk_norm(groups: Groups, batch_size: int) -> jax.Array:
    batches = _batches(groups, batch_size)
    sums = [functools.reduce(operator.add, map(_shrunk_square, batch)).sum() for batch in batches]
    return jnp.sqrt(functools.reduce(operator.add, sums))


def _shrunk_square(leaf: jax.Array) -> jax.Array:
    """Infinite only where `leaf` is not finite. It shrinks the bits, since XLA moves a factor out of a square."""
    bits, shift = _magnitude_bits(leaf), _SHRINK_EXPONENT << 23
    shrunk = jnp.where(bits < _INFINITY_BITS, jnp.clip(bits, shift, _NORM_LIMIT_BITS) - shift, _INFINITY_BITS)
    return jnp.square(_from_bits(shrunk))


def _magnitude_bits(leaf: jax.Array) -> jax.Array:
    """The bits of the magnitudes as float32. They reach `_INFINITY_BITS` only where `leaf` is not finite."""
    bits = lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.int32) & _WITHOUT_SIGN
    if leaf.dtype == jnp.float32:
        return bits
    return jnp.where(jnp.isfinite(leaf), jnp.minimum(bits, _INFINITY_BITS - 1), _INFINITY_BITS)


def _from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
