"""Identities that change how a value is differentiated. The compiler drops what only their other operands need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import zero_from_primal

from lossscale._jax import hijax, jaxprs
from lossscale._quantize.scaled import pinned
from lossscale._util.types import FLOAT32


@jax.custom_jvp
def without_derivative(array: Any) -> Any:
    """Like `lax.stop_gradient`, but it can be transposed, as it must be inside a derivative rule."""
    return array


@functools.partial(without_derivative.defjvp, symbolic_zeros=True)
def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return without_derivative(*primals), zero_from_primal(primals[0], symbolic_zeros=True)


@jax.custom_jvp
def with_derivative_of(copy: Any, original: Any) -> Any:
    """`copy`, which is differentiated as a cast of `original`."""
    return copy


@with_derivative_of.defjvp
def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return with_derivative_of(*primals), lax.convert_element_type(tangents[1], primals[0].dtype)


def with_float32_gradient(array: Any) -> Callable[[], Any]:
    """Gives a half-precision array to each step of a loop, so that the steps' gradients add up in float32."""
    copy, wide = without_derivative(array), array.astype(FLOAT32)
    return lambda: with_derivative_of(copy, wide)


def as_result_of(gather: Any, widen: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Widens the parts of a gathered narrow copy, and differentiates that as the gather of the float32 original."""

    @jax.custom_jvp
    def gathered(original: Any, *parts: Any) -> list[Any]:
        return [widen(*parts)]

    gathered.defjvp(lambda primals, tangents: (gathered(*primals), jaxprs.bind(gather, tangents[:1])))
    return gathered


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_narrow_gradient(dtype: Any, array: Any) -> Any:
    """An array whose gradient is held in `dtype`, so that XLA computes it once for all its readers."""
    return array


@with_narrow_gradient.defjvp
def _(dtype: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return with_narrow_gradient(dtype, *primals), pinned(tangents[0].astype(dtype)).astype(primals[0].dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_softmax_of(axes: tuple[int, ...], probabilities: Any, logits: Any) -> Any:
    """`probabilities`, which are differentiated as the softmax of `logits`. That needs no float32 tensor."""
    return probabilities


@as_softmax_of.defjvp
def _(axes: tuple[int, ...], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    def derivative(probabilities: Any, change: Any) -> Any:
        weights = probabilities.astype(FLOAT32)
        # Rounded weights no longer add up to one, which would swamp the small derivative of a peaked row.
        mean_change = (weights * change).sum(axes, keepdims=True) / weights.sum(axes, keepdims=True)
        return (weights * (change - mean_change)).astype(probabilities.dtype)

    probabilities = as_softmax_of(axes, *primals)
    # The checkpoint keeps the backward pass from saving the probabilities in float32. A new one has no transpose.
    linear = derivative if hijax.has_new_checkpoints() else jax.checkpoint(derivative, prevent_cse=False)
    return probabilities, linear(probabilities, tangents[1])
