"""Appending steps to a plan, and the casts between them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lossscale._quantize import formats
from lossscale._quantize.formats import Format
from lossscale._util.types import FLOAT32
from lossscale.casting._emit.derivatives import with_derivative_of, without_derivative
from lossscale.casting._emit.steps import Backward, Step, Value, structure

_CHEAP = (Backward.IDENTITY, Backward.LINEAR, Backward.RECOMPUTED)
_LONGEST_CHAIN = 16


class Builder:
    """The steps of one body.

    Attributes:
        source: The line and scopes that new steps get.
        left_to_xla: New steps stay outside every checkpoint.
        locate: A cast of a narrow result counts as part of the operation that gave it.
    """

    def __init__(self, source: Any, locate: bool) -> None:
        self.source, self.locate = source, locate
        self.left_to_xla = False
        self.steps: list[Step] = []

    def add(
        self,
        operation: Callable[..., Sequence[Any]],
        key: Hashable,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        backward: Backward,
    ) -> Sequence[Value]:
        if self.left_to_xla and backward is not Backward.OWN_RULES:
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

    def narrow_operand(self, value: Value, form: Format, backward: Backward) -> Value:
        """`value` as the operand of a matmul that JAX differentiates."""
        if value.narrow_copy is None or value.dtype == form.dtype:
            return self.cast(value, form.dtype, backward)
        (copy,) = value.narrow_copy(form)
        return self.apply(with_derivative_of, (), [copy, value], form.dtype, Backward.SAVED)

    def narrow_parts(self, value: Value, form: Format, backward: Backward) -> Sequence[Value]:
        """The parts of `value` in a format, without a derivative. An operand that matmuls share is measured once."""
        if value.narrow_copy is not None:
            return value.narrow_copy(form)
        if form not in value.casts:
            recipe = _arithmetic_before(value) if form.is_scaled and not form.staged else None
            if recipe and not form.is_probabilities:
                value.casts[form] = self._measured_apart(value, form, *recipe)
            else:
                # An exponent costs a pass over its array, and nothing to keep.
                kept = Backward.SAVED_AS_BITS if form.is_scaled else backward
                operation = functools.partial(_narrow, form)
                value.casts[form] = self.add(operation, (_narrow, form), [value], parts_of(form), kept)
        return value.casts[form]

    def _measured_apart(
        self, value: Value, form: Format, steps: Sequence[Step], sources: Sequence[Value]
    ) -> list[Value]:
        """Computes a value twice, to measure it and to scale it. XLA would rather write it out in float32."""

        def measure(*arrays: Any) -> list[Any]:
            known = dict(zip(sources, lax.optimization_barrier([without_derivative(x) for x in arrays]), strict=True))
            for step in steps:
                operands = [known.get(x, x.array) for x in step.inputs]
                results = operands[:1] if step.backward is Backward.IDENTITY else step.operation(*operands)
                known.update(zip(step.outputs, results, strict=True))
            return [formats.measure(form, known[value])]

        key = (formats.measure, form, structure(steps, sources, [value]))
        (exponent,) = self.add(measure, key, sources, parts_of(form)[1:], Backward.SAVED)
        return [self.apply(_scale, (form,), [value, exponent], form.dtype, Backward.SAVED_AS_BITS), exponent]

    def copy_of(self, value: Value, form: Format) -> Sequence[Value]:
        """Narrow parts that are made here, to be gathered or to be used in a loop."""
        if value.narrow_copy is not None:
            return value.narrow_copy(form)
        kept = Backward.SAVED_AS_BITS if form.is_scaled else Backward.SAVED
        return self.add(functools.partial(_copy, form), (_copy, form), [value], parts_of(form), kept)


def parts_of(form: Format) -> list[Value]:
    narrow, *others = form.part_dtypes
    return [Value(FLOAT32, narrow), *(Value(dtype, dtype) for dtype in others)]


def _arithmetic_before(value: Value) -> tuple[list[Step], list[Value]] | None:
    """The few cheap steps that make a value from narrow ones, in order, and those sources. None if there are none."""
    steps: dict[Step, None] = {}
    sources: dict[Value, None] = {}

    def visit(current: Value, depth: int) -> bool:
        step = current.producer
        if step is None or step.backward not in _CHEAP or current.ends_layer:
            sources.update({} if current.is_constant else {current: None})
        elif step not in steps:
            needed = step.inputs[:1] if step.backward is Backward.IDENTITY else step.inputs
            if depth > _LONGEST_CHAIN or not all(visit(operand, depth + 1) for operand in needed):
                return False
            steps[step] = None
        return True

    is_worth_it = visit(value, 0) and steps and any(source.is_narrowed for source in sources)
    return (list(steps), list(sources)) if is_worth_it else None


def _scale(form: Format, array: Any, exponent: Any) -> Any:
    return formats.scale(form, without_derivative(array), exponent)


def _convert(dtype: Any, limit: float | None, array: Any) -> Any:
    return lax.convert_element_type(jnp.clip(array, -limit, limit) if limit else array, dtype)


def _narrow(form: Format, array: Any) -> list[Any]:
    return formats.narrow(form, without_derivative(array))


def _copy(form: Format, array: Any) -> list[Any]:
    narrow, *others = _narrow(form, array)
    # Without the barrier, XLA's partitioner gathers a sharded array first and casts it afterwards.
    return [lax.optimization_barrier(narrow), *others]
