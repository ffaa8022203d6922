"""The steps of a narrowed matmul or convolution, the casts of its operands included."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from lossscale import _jaxprs
from lossscale.casting.builder import Builder
from lossscale.casting.decide import Decision
from lossscale.casting.derivatives import without_derivative
from lossscale.casting.flow import Flow
from lossscale.casting.graph import FLOAT32, Node, Tensor
from lossscale.casting.steps import Backward, Value


def add_matmul(builder: Builder, node: Node, decision: Decision, inputs: Sequence[Value], flow: Flow) -> Value:
    operands = []
    for value, dtype, tensor in zip(inputs, decision.operands, node.inputs, strict=True):
        builder.in_attention = not flow.attention.isdisjoint(tensor.producers)
        operands.append(builder.narrow_operand(value, dtype, _how_to_keep(node, tensor, flow)))
    builder.in_attention = node in flow.attention
    equation, (dtype,) = node.equation, decision.results
    key = (equation.primitive, *equation.params.items(), equation.ctx, dtype)
    if dtype != FLOAT32:
        multiply = functools.partial(_multiply, equation, dtype)
        return builder.add(multiply, key, operands, [Value(node.outputs[0].dtype, dtype)], Backward.SAVED)[0]
    # The matmul stays outside the derivative rule, where a remat policy can see it.
    multiply = functools.partial(_multiply_without_derivative, equation)
    (wide,) = builder.add(multiply, key, operands, [Value(FLOAT32, FLOAT32)], Backward.SAVED)
    attach = _with_narrow_derivative(equation)
    return builder.add(attach, ("derivative", key), [wide, *operands], [Value(FLOAT32, FLOAT32)], Backward.LINEAR)[0]


def _how_to_keep(node: Node, operand: Tensor, flow: Flow) -> Backward:
    if not flow.is_computed(operand):
        return Backward.SAVED
    # A convolution's operands are as large as all else that is saved, and cheap to compute again.
    return Backward.LINEAR if node.name == "conv_general_dilated" else Backward.SAVED_EXCEPT_ON_TPU


def _multiply(equation: Any, dtype: Any, *operands: Any) -> list[Any]:
    return _jaxprs.bind(equation, operands, preferred_element_type=dtype)


def _multiply_without_derivative(equation: Any, *operands: Any) -> list[Any]:
    return _multiply(equation, FLOAT32, *map(without_derivative, operands))


def _with_narrow_derivative(equation: Any) -> Callable[..., list[Any]]:
    """Gives a float32 result a derivative whose matmuls stay in half precision."""

    @jax.custom_jvp
    def attach(result: Any, *operands: Any) -> list[Any]:
        return [result]

    @functools.partial(attach.defjvp, symbolic_zeros=True)
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        _, left, right, *indices = primals
        terms = [
            _multiply(equation, left.dtype, *pair, *indices)[0]
            for pair in ((tangents[1], right), (left, tangents[2]))
            if not any(isinstance(operand, SymbolicZero) for operand in pair)
        ]
        return attach(*primals), [functools.reduce(lax.add, terms).astype(FLOAT32) if terms else tangents[0]]

    return attach
