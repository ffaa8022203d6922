"""A call around one matmul, which each back end may lower in its own way.

JAX knows the back end only when it lowers, long after it has differentiated. So the call holds the plain matmul, its
derivatives are calls again, and a remat policy is asked about the matmul inside.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Recompute
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from lossscale._jax import interpreters, jaxprs, primitives
from lossscale._quantize import cpu_kernels

# By platform, primitive and the operands' type. Anything else is lowered as it is.
KERNELS: dict[tuple[str, str, str], Callable[..., Any]] = {
    ("cpu", "conv_general_dilated", "bfloat16"): cpu_kernels.convolution
}
if jax.__version_info__ < (0, 12):  # later versions reach the fast kernels by themselves
    KERNELS |= {("cpu", "dot_general", dtype): cpu_kernels.dot for dtype in ("bfloat16", "int8")}


def call(multiply: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """`multiply(left, right)`, which must be linear in each and close over no array."""
    interpreters.let_enter(matmul_p, _run)
    program = jax.make_jaxpr(multiply)(jax.typeof(left), jax.typeof(right))
    # A parameter named `call_jaxpr` would make checkify take this for one of JAX's own calls.
    return matmul_p.bind(left, right, jaxpr=program)


def _run(*operands: Any, jaxpr: Any, platform: str | None = None) -> Any:
    body, _ = jaxprs.open_up(jaxpr)
    values = dict(zip(body.invars, operands, strict=True))
    for equation in body.eqns:
        inputs = [jaxprs.read(values, atom) for atom in equation.invars]
        kernel = platform and KERNELS.get((platform, equation.primitive.name, equation.invars[0].aval.dtype.name))
        results = [kernel(equation, *inputs)] if kernel else jaxprs.bind(equation, inputs)
        values.update(zip(equation.outvars, results, strict=True))
    return jaxprs.read(values, body.outvars[0])


def _transpose(cotangent: Any, left: Any, right: Any, *, jaxpr: Any) -> list[Any]:
    multiply = functools.partial(_run, jaxpr=jaxpr)
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(left):
        return [
            call(lambda g, y: jax.linear_transpose(lambda x: multiply(x, y), left.aval)(g)[0], cotangent, right),
            None,
        ]
    return [None, call(lambda g, x: jax.linear_transpose(lambda y: multiply(x, y), right.aval)(g)[0], cotangent, left)]


def _batch(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        return matmul_p.bind(*operands, jaxpr=jaxpr), None
    return call(jax.vmap(functools.partial(_run, jaxpr=jaxpr), tuple(axes)), *operands), 0


def _split_for_remat(saveable: Any, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Any) -> tuple[Any, ...]:
    """The equation of each pass, whether the result is unknown and whether it is recomputed, and what to save."""
    needed = [x for x, is_here in zip(equation.invars, at_hand, strict=True) if isinstance(x, core.Var) and not is_here]
    if any(unknown):
        return None, equation, [True], [True], needed
    inner = next(x for x in jaxprs.nested_equations(equation) if x.primitive.name in primitives.MATMULS)
    answer = saveable(inner.primitive, *(atom.aval for atom in inner.invars), **inner.params)
    if not answer or answer is Recompute:
        return equation, equation, [False], [True], needed
    return equation, None, [False], [False], []


matmul_p = core.Primitive("matmul_by_platform")
matmul_p.def_impl(_run)
matmul_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals[0])
mlir.register_lowering(matmul_p, mlir.lower_fun(_run, multiple_results=False))
mlir.register_lowering(matmul_p, mlir.lower_fun(functools.partial(_run, platform="cpu"), multiple_results=False), "cpu")
ad.defjvp(
    matmul_p,
    lambda tangent, _, right, **params: matmul_p.bind(tangent, right, **params),
    lambda tangent, left, _, **params: matmul_p.bind(left, tangent, **params),
)
ad.primitive_transposes[matmul_p] = _transpose
batching.fancy_primitive_batchers[matmul_p] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[matmul_p] = _split_for_remat
