"""A matmul whose derivatives narrow their own operands, as a JAX primitive.

Scaling by a tensor's present values is not linear, so JAX could not transpose it, and a `custom_vjp` would give up
forward mode. A matmul's two transposes are matmuls again, so one primitive serves every order of derivative.
It has three corners: the left operand, the right one and the result. It computes any corner from the other two.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lossscale._jax import jaxprs, primitives
from lossscale._quantize import formats
from lossscale._quantize.formats import Format
from lossscale._util.types import FLOAT32

LEFT, RIGHT, RESULT = range(3)


class Recipe(NamedTuple):
    """For each corner, its format as an operand, and the type that the matmul which computes it should give."""

    formats: tuple[Format, ...]
    results: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Product:
    """One use of the primitive. Its operands are the two other corners, any indices, and then any narrow parts.

    Attributes:
        primitive: The matmul or convolution, with its `params`.
        corner: The corner that it computes, whose type is `aval`.
        narrowed: The corner whose narrow parts are given, so that they are not worked out again.
        mapped: For each `vmap`, outermost first, whether it maps the first axis of each corner and index.
    """

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    recipe: Recipe
    corner: int
    aval: Any
    narrowed: int | None = None
    mapped: tuple[tuple[bool, ...], ...] = ()

    @classmethod
    def of(cls, equation: Any, recipe: Recipe) -> "Product":
        params = {**equation.params, "preferred_element_type": FLOAT32}
        aval = equation.outvars[0].aval.update(dtype=FLOAT32, weak_type=False)
        return cls(equation.primitive, tuple(params.items()), recipe, RESULT, aval)

    @property
    def given(self) -> list[int]:
        return [corner for corner in (LEFT, RIGHT, RESULT) if corner != self.corner]

    def split(self, operands: Sequence[Any]) -> tuple[dict[int, Any], Sequence[Any], Sequence[Any]]:
        """The given corners, the indices and the narrow parts."""
        end = len(operands) - (0 if self.narrowed is None else len(self.recipe.formats[self.narrowed].part_dtypes))
        return dict(zip(self.given, operands, strict=False)), operands[2:end], operands[end:]

    def __call__(
        self, corners: dict[int, Any], indices: Sequence[Any], narrowed: int | None = None, parts: Sequence[Any] = ()
    ) -> Any:
        product = dataclasses.replace(self, narrowed=narrowed if parts else None)
        return product_p.bind(*(corners[corner] for corner in self.given), *indices, *parts, product=product)

    def __str__(self) -> str:
        return f"{self.primitive.name}, {('left', 'right', 'result')[self.corner]}"


def evaluate(*operands: Any, product: Product) -> Any:
    corners, indices, parts = product.split(operands)
    arrays, exponents = {}, []
    for corner, array in corners.items():
        # Each mapped example keeps a scale of its own, unless the examples are added up.
        own_levels = [level for level in product.mapped if level[corner]]
        separate = [axis for axis, level in enumerate(own_levels) if level[product.corner]]
        form = product.recipe.formats[corner]
        arrays[corner], *exponent = parts if corner == product.narrowed else formats.narrow(form, array, separate)
        if exponent and exponent[0].ndim:
            result_levels = [level for level in product.mapped if level[product.corner]]
            kept = [axis for axis, level in enumerate(result_levels) if level[corner]]
            exponent = [jnp.expand_dims(exponent[0], [x for x in range(product.aval.ndim) if x not in kept])]
        exponents += exponent
    is_float8 = product.recipe.formats[RESULT].dtype.itemsize == 1
    if is_float8 and product.recipe.results[product.corner] == FLOAT32 and not product.mapped:
        # cuBLAS applies one factor to a float8 matmul's float32 result at no cost.
        return _multiply(product, corners, arrays, indices, formats.power_of_two(jnp.add(*exponents)))
    return formats.widen(_multiply(product, corners, arrays, indices), *exponents)


def _multiply(
    product: Product, wide: dict[int, Any], narrow: dict[int, Any], indices: Sequence[Any], factor: Any = None
) -> Any:
    """Has JAX work out the float32 matmul for a corner, then runs that on the narrow arrays."""
    avals = [jax.typeof(wide[corner]) if corner in wide else product.aval for corner in (LEFT, RIGHT, RESULT)]
    program = jax.make_jaxpr(functools.partial(_in_float32, product))(*avals, *indices)
    jaxpr, consts = jaxprs.open_up(program)
    values = dict(zip(jaxpr.constvars, consts, strict=True))
    values.update(zip(jaxpr.invars, [*map(narrow.get, (LEFT, RIGHT, RESULT)), *indices], strict=True))
    for equation in jaxpr.eqns:
        inputs = [jaxprs.read(values, atom) for atom in equation.invars]
        if equation.primitive.name in primitives.MATMULS:
            first, second = (product.recipe.formats[corner] for corner in product.given)
            terms = primitives.contraction_length(equation)
            is_last_sum = all(later.primitive.name != "reduce_sum" for later in jaxpr.eqns)
            wanted = product.recipe.results[product.corner] if is_last_sum else FLOAT32
            results = jaxprs.bind(
                equation, inputs, preferred_element_type=formats.result_dtype(first, second, wanted, terms)
            )
            results = results if factor is None else [results[0] * factor]
        else:
            results = jaxprs.bind(equation, inputs)
        values.update(zip(equation.outvars, results, strict=True))
    return jaxprs.read(values, jaxpr.outvars[0])


def _in_float32(product: Product, left: Any, right: Any, result: Any, *indices: Any) -> Any:
    multiply: Callable[..., Any] = functools.partial(product.primitive.bind, **dict(product.params))
    for level in reversed(product.mapped):
        multiply = _mapped(multiply, level)
    if product.corner == LEFT:
        return jax.linear_transpose(lambda x: multiply(x, right, *indices), left)(result)[0]
    if product.corner == RIGHT:
        return jax.linear_transpose(lambda x: multiply(left, x, *indices), right)(result)[0]
    return multiply(left, right, *indices)


def _mapped(multiply: Callable[..., Any], level: Sequence[bool]) -> Callable[..., Any]:
    in_axes = [0 if is_mapped else None for position, is_mapped in enumerate(level) if position != RESULT]
    mapped = jax.vmap(multiply, tuple(in_axes))
    return mapped if level[RESULT] else lambda *operands: mapped(*operands).sum(0)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    corners, indices, parts = product.split(primals)
    terms = [
        product({**corners, corner: tangent}, indices, product.narrowed, () if corner == product.narrowed else parts)
        for corner, tangent in zip(product.given, tangents, strict=False)
        if not isinstance(tangent, ad.Zero)
    ]
    tangent = functools.reduce(jnp.add, terms) if terms else ad.Zero(product.aval)
    return product_p.bind(*primals, product=product), tangent


def _transpose(cotangent: Any, *operands: Any, product: Product) -> list[Any]:
    corners, indices, parts = product.split(operands)
    (unknown,) = (corner for corner, array in corners.items() if ad.is_undefined_primal(array))
    aval = corners.pop(unknown).aval
    gradients: list[Any] = [None] * len(operands)
    if not isinstance(cotangent, ad.Zero):
        transposed = dataclasses.replace(product, corner=unknown, aval=aval)
        gradient = transposed({**corners, product.corner: cotangent}, indices, product.narrowed, parts)
        gradients[product.given.index(unknown)] = gradient
    return gradients


def _batch(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    corners, indices, parts = product.split(moved)
    corner_axes, index_axes, part_axes = product.split(axes)
    if any(axis is not None for axis in part_axes):
        parts = ()  # they have a scale for each example, which a sum over examples could not use
    if all(axis is None for axis in (*corner_axes.values(), *index_axes)):
        return product(corners, indices, product.narrowed, parts), None
    level = [corner_axes.get(corner, 0) for corner in (LEFT, RIGHT, RESULT)] + list(index_axes)
    aval = core.unmapped_aval(axis_data.size, 0, product.aval, axis_data.explicit_mesh_axis)
    mapped = (tuple(axis is not None for axis in level), *product.mapped)
    return dataclasses.replace(product, aval=aval, mapped=mapped)(corners, indices, product.narrowed, parts), 0


product_p = core.Primitive("narrow_product")
product_p.def_impl(evaluate)
product_p.def_abstract_eval(lambda *_, product: product.aval)
mlir.register_lowering(product_p, mlir.lower_fun(evaluate, multiple_results=False))
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
