"""The steps of a narrowed matmul or convolution, the narrowing of its operands included.

The matmul itself always stays outside any derivative rule, where a remat policy can see it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from lossscale._jax import jaxprs, primitives
from lossscale._quantize import formats
from lossscale._quantize.product import LEFT, RESULT, RIGHT, Product, Recipe
from lossscale._util.types import FLOAT32
from lossscale.casting._decide.flow import Flow
from lossscale.casting._decide.graph import Node, Tensor
from lossscale.casting._emit.builder import Builder
from lossscale.casting._emit.derivatives import without_derivative
from lossscale.casting._emit.steps import Backward, Value

Terms = Callable[[Sequence[Any], Sequence[Any]], list[Any]]


def add_matmul(builder: Builder, node: Node, recipe: Recipe, inputs: Sequence[Value], flow: Flow) -> Value:
    """The result, in whichever type it comes in."""
    needs_own_derivative = recipe.formats[RESULT].is_scaled or FLOAT32 in recipe.results[:RESULT]
    return (_add_product if needs_own_derivative else _add_plain)(builder, node, recipe, inputs, flow)


def _add_plain(builder: Builder, node: Node, recipe: Recipe, inputs: Sequence[Value], flow: Flow) -> Value:
    left_to_xla, operands = builder.left_to_xla, list(inputs)
    for corner in (LEFT, RIGHT):
        tensor, form = node.inputs[corner], recipe.formats[corner]
        # An operand is cast where it is made, and only attention's probabilities are made outside a checkpoint.
        builder.left_to_xla = left_to_xla and flow.is_probabilities(tensor)
        operands[corner] = builder.narrow_operand(inputs[corner], form, _how_to_keep(node, tensor, flow))
    builder.left_to_xla = left_to_xla
    equation, dtype = node.equation, recipe.results[RESULT]
    key = (primitives.operation_key(equation), dtype)
    if dtype != FLOAT32:
        multiply = functools.partial(_multiply, equation, dtype)
        return builder.add(multiply, key, operands, [Value(node.outputs[0].dtype, dtype)], Backward.SAVED)[0]
    multiply = functools.partial(_multiply_without_derivative, equation)
    (wide,) = builder.add(multiply, key, operands, [Value(FLOAT32, FLOAT32)], Backward.SAVED)
    attach = _with_derivative(functools.partial(_narrow_terms, equation))
    return builder.add(attach, ("derivative", key), [wide, *operands], [Value(FLOAT32, FLOAT32)], Backward.IDENTITY)[0]


def _add_product(builder: Builder, node: Node, recipe: Recipe, inputs: Sequence[Value], flow: Flow) -> Value:
    equation, product, result = node.equation, Product.of(node.equation, recipe), Value(FLOAT32, FLOAT32)
    wide, indices = [builder.cast(value, FLOAT32) for value in inputs[:2]], inputs[2:]
    if flow.rule.is_linear:  # an operand may be a tangent, whose narrowing JAX could not transpose
        multiply = functools.partial(_multiply_as_product, product)
        return builder.add(multiply, product, [*wide, *indices], [result], Backward.SAVED)[0]
    left, right = (
        builder.narrow_parts(inputs[corner], recipe.formats[corner], _how_to_keep(node, node.inputs[corner], flow))
        for corner in (LEFT, RIGHT)
    )
    terms = primitives.contraction_length(equation)
    dtype = formats.result_dtype(recipe.formats[LEFT], recipe.formats[RIGHT], recipe.results[RESULT], terms)
    multiply = functools.partial(_multiply, equation, dtype)
    operands = [left[0], right[0], *indices]
    (raw,) = builder.add(
        multiply, (primitives.operation_key(equation), dtype), operands, [Value(FLOAT32, dtype)], Backward.SAVED_AS_BITS
    )
    value = builder.apply(formats.widen, (), [raw, *left[1:], *right[1:]], FLOAT32, Backward.LINEAR)
    attach = _with_derivative(functools.partial(_product_terms, product, len(left)))
    return builder.add(attach, product, [value, *wide, *left, *right, *indices], [result], Backward.IDENTITY)[0]


def _how_to_keep(node: Node, operand: Tensor, flow: Flow) -> Backward:
    if not flow.is_computed(operand):
        return Backward.SAVED
    # A convolution's operands are as large as all else that is saved, and cheap to compute again.
    return Backward.LINEAR if node.name == "conv_general_dilated" else Backward.SAVED_EXCEPT_ON_TPU


def _multiply(equation: Any, dtype: Any, *operands: Any) -> list[Any]:
    return jaxprs.bind(equation, operands, preferred_element_type=dtype)


def _multiply_without_derivative(equation: Any, *operands: Any) -> list[Any]:
    return _multiply(equation, FLOAT32, *map(without_derivative, operands))


def _multiply_as_product(product: Product, left: Any, right: Any, *indices: Any) -> list[Any]:
    return [product({LEFT: left, RIGHT: right}, indices)]


def _with_derivative(terms_of: Terms) -> Callable[..., list[Any]]:
    """Takes a float32 result and operands, and returns the result with the sum of these terms as its derivative."""

    @jax.custom_jvp
    def attach(result: Any, *operands: Any) -> list[Any]:
        return [result]

    @functools.partial(attach.defjvp, symbolic_zeros=True)
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        changes = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents[1:3]]
        terms = terms_of(primals[1:], changes)
        return attach(*primals), [functools.reduce(lax.add, terms).astype(FLOAT32) if terms else tangents[0]]

    return attach


def _narrow_terms(equation: Any, operands: Sequence[Any], changes: Sequence[Any]) -> list[Any]:
    """JAX would multiply the float32 gradient of a float32 result in float32. These stay in half precision."""
    left, right, *indices = operands
    pairs = [pair for pair in ((changes[LEFT], right), (left, changes[RIGHT])) if all(x is not None for x in pair)]
    return [_multiply(equation, left.dtype, *pair, *indices)[0] for pair in pairs]


def _product_terms(product: Product, part_count: int, operands: Sequence[Any], changes: Sequence[Any]) -> list[Any]:
    """Each term reads the other operand's narrow parts. Only a second derivative needs its float32 value."""
    wide, rest = dict(enumerate(operands[:2])), operands[2:]
    parts, indices = (rest[:part_count], rest[part_count : 2 * part_count]), rest[2 * part_count :]
    return [
        product({**wide, corner: changes[corner]}, indices, other, parts[other])
        for corner, other in ((LEFT, RIGHT), (RIGHT, LEFT))
        if changes[corner] is not None
    ]
