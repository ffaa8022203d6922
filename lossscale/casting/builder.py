"""Appending steps to a plan, and the casts between them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lossscale.casting.derivatives import with_derivative_of, without_derivative
from lossscale.casting.graph import FLOAT32
from lossscale.casting.steps import Backward, Step, Value


class Builder:
    """The steps of one body.

    Attributes:
        source: The line and scopes that new steps get.
        in_attention: New steps are part of attention, between its two matmuls.
        locate: A cast of a narrow result counts as part of the operation that gave it.
    """

    def __init__(self, source: Any, locate: bool) -> None:
        self.source, self.locate = source, locate
        self.in_attention = False
        self.steps: list[Step] = []

    def add(
        self,
        operation: Callable[..., Sequence[Any]],
        key: Hashable,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        backward: Backward,
    ) -> Sequence[Value]:
        if self.in_attention and backward is not Backward.OWN_RULES:
            backward = Backward.LEFT_TO_XLA
        step = Step(operation, key, inputs, outputs, self.source, backward)
        for value in outputs:
            value.producer = step
        self.steps.append(step)
        return outputs

    def apply(
        self, fn: Callable[..., Any], settings: tuple[Any, ...], inputs: Sequence[Value], dtype: Any, backward: Backward
    ) -> Value:
        """The one result of `fn(*settings, *inputs)`, which stands for a float32 value."""

        def operation(*arrays: Any) -> list[Any]:
            return [fn(*settings, *arrays)]

        return self.add(operation, (fn, *settings), inputs, [Value(FLOAT32, dtype)], backward)[0]

    def cast(self, value: Value, dtype: Any, backward: Backward = Backward.LINEAR, *, saturate: bool = False) -> Value:
        """`value` in `dtype`. With `saturate`, what is too large for that type stays finite."""
        if value.dtype == dtype:
            return self._through_float32(value) if value.is_narrowed and value.has_many_uses else value
        if dtype in value.casts:
            return value.casts[dtype]
        limit = float(jnp.finfo(dtype).max) if saturate else None
        if value.is_constant:
            with np.errstate(over="ignore"):
                array = np.asarray(np.clip(value.array, -limit, limit) if limit else value.array, dtype)
            return Value(value.traced_dtype, dtype, is_constant=True, array=array)
        result = self.apply(_convert, (dtype, limit), [value], dtype, backward)
        if self.locate and value.is_narrowed and value.producer and result.producer:
            result.producer.source = value.producer.source  # its derivative narrows that operation's gradient
        # A weight, or a value with many uses, is narrowed anew for each, so that its gradients add up in float32.
        if dtype == FLOAT32 or (value.producer is not None and not value.has_many_uses):
            value.casts[dtype] = result
        return result

    def _through_float32(self, value: Value) -> Value:
        return self.apply(_convert, (value.dtype, None), [self.cast(value, FLOAT32)], value.dtype, Backward.LINEAR)

    def narrow_operand(self, value: Value, dtype: Any, backward: Backward) -> Value:
        """`value` as a matmul's operand."""
        if value.narrow_copy is None or value.dtype == dtype:
            return self.cast(value, dtype, backward)
        (copy,) = value.narrow_copy(dtype)
        return self.apply(with_derivative_of, (), [copy, value], dtype, Backward.SAVED)

    def copy_of(self, value: Value, dtype: Any) -> tuple[Value, ...]:
        """A narrow copy that has no derivative."""
        if value.narrow_copy is not None:
            return value.narrow_copy(dtype)
        return (self.apply(_copy, (dtype,), [value], dtype, Backward.LINEAR),)


def _convert(dtype: Any, limit: float | None, array: Any) -> Any:
    return lax.convert_element_type(jnp.clip(array, -limit, limit) if limit else array, dtype)


def _copy(dtype: Any, array: Any) -> Any:
    # Without the barrier, XLA's partitioner gathers a sharded array first and casts it afterwards.
    return lax.optimization_barrier(lax.convert_element_type(without_derivative(array), dtype))
