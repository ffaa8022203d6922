"""Running in float32 what a program computes in float16. Its results keep their types."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from lossscale._jax import frames, jaxprs, primitives
from lossscale._util.trees import is_array
from lossscale._util.types import FLOAT16, FLOAT32

Keeps = Callable[[Any], bool]

# Any other primitive may depend on its operands' type, as a bitcast or a callback does.
_TAKE_ANY_FLOAT = (
    primitives.CHEAP
    | primitives.MATMULS
    | primitives.PLAIN_CALLS
    | primitives.LOOPS
    | primitives.CHOICES
    | {"remat2", "cond", "psum", "psum_invariant", "pmax", "all_to_all", "ppermute", "reduce_scatter"}
    | {"scatter", "scatter-add", "select_and_scatter_add", "select_and_gather_add", "optimization_barrier"}
    | {"floor", "ceil", "round", "rem", "erf_inv", "atan", "atan2", "asinh", "cummax", "cummin"}
)


def without_float16(program: Any, keeps: Keeps) -> Any:
    """A closed jaxpr with no inputs, with float32 in place of float16 except in the equations that `keeps` picks."""
    if not any(_has_float16(equation, keeps) for equation in program.eqns):
        return program

    def run() -> list[Any]:
        return [_as_type(x, aval) for x, aval in zip(_replay(program, keeps), program.out_avals, strict=True)]

    return jax.make_jaxpr(run)()


def _is_float16(aval: Any) -> bool:
    return primitives.is_half(aval) and aval.dtype == FLOAT16


def _has_float16(equation: Any, keeps: Keeps) -> bool:
    if keeps(equation):
        return False
    inner = (inner for program in jaxprs.programs(equation) for inner in program.eqns)
    is_here = any(_is_float16(atom.aval) for atom in (*equation.invars, *equation.outvars))
    return is_here or any(_has_float16(x, keeps) for x in inner)


def _widened(value: Any) -> Any:
    if not is_array(value) and not hasattr(value, "dtype"):
        return value
    if value.dtype != FLOAT16 or isinstance(value, jax.ref.Ref | jax.custom_derivatives.SymbolicZero):
        return value
    return value.astype(FLOAT32) if isinstance(value, jax.Array) or np.ndim(value) == 0 else jnp.float32(value)


def _as_type(value: Any, aval: Any) -> Any:
    return lax.convert_element_type(value, FLOAT16) if _is_float16(aval) else value


def _replay(program: Any, keeps: Keeps, *inputs: Any) -> list[Any]:
    jaxpr, consts = jaxprs.open_up(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], map(_widened, [*consts, *inputs]), strict=True))

    def read(atom: Any) -> Any:
        is_literal = isinstance(atom, core.Literal) and _is_float16(atom.aval)
        return np.float32(atom.val) if is_literal else jaxprs.read(values, atom)

    for equation in jaxpr.eqns:
        with jaxprs.source_context(equation.source_info):
            values.update(zip(equation.outvars, _run(equation, keeps, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _run(equation: Any, keeps: Keeps, operands: Sequence[Any]) -> list[Any]:
    name, changes = equation.primitive.name, _has_float16(equation, keeps)
    if changes and name in primitives.CUSTOM_CALLS:
        return _with_own_rules(equation, keeps, operands)
    if changes and name == "shard_map":
        body = functools.partial(_replay, equation.params["jaxpr"], keeps)
        return list(jaxprs.shard_map_like(equation, body)(*operands))
    if changes and name in _TAKE_ANY_FLOAT:
        return jaxprs.bind(equation, operands, **_widened_params(equation, keeps))
    if changes and all(any(_is_float16(x.aval) for x in atoms) for atoms in (equation.invars, equation.outvars)):
        frames.warn(
            f"The model runs {name} in float16, where gradients can underflow, and these settings use no loss scale. "
            "Write that part in float32 or bfloat16, or use 'mixed_float16' without scaling=."
        )
    narrow = [_as_type(operand, atom.aval) for operand, atom in zip(operands, equation.invars, strict=True)]
    return list(map(_widened, jaxprs.bind(equation, narrow)))


def _widened_params(equation: Any, keeps: Keeps) -> dict[str, Any]:
    def retraced(program: Any) -> Any:
        avals = (var.aval for var in jaxprs.open_up(program)[0].invars)
        wide = [aval.update(dtype=FLOAT32) if _is_float16(aval) else aval for aval in avals]
        return jax.make_jaxpr(functools.partial(_replay, program, keeps))(*wide)

    params = equation.params
    dtypes = (name for name, value in params.items() if isinstance(value, np.dtype) and value == FLOAT16)
    changed: dict[str, Any] = dict.fromkeys(dtypes, FLOAT32)
    if params.get("precision") in (lax.DotAlgorithmPreset.F16_F16_F16, lax.DotAlgorithmPreset.F16_F16_F32):
        changed["precision"] = None
    return changed | jaxprs.with_programs(equation, list(map(retraced, jaxprs.programs(equation))))


def _with_own_rules(equation: Any, keeps: Keeps, operands: Sequence[Any]) -> list[Any]:
    """Each rule is traced for the types that it was written for, and that trace is widened."""
    body = equation.params["call_jaxpr"]

    def original(*arrays: Any) -> list[Any]:
        return jaxprs.bind(equation, [_as_type(x, atom.aval) for x, atom in zip(arrays, equation.invars, strict=True)])

    def wide(fn: Callable[[], Any]) -> Any:
        program, shapes = jax.make_jaxpr(fn, return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), _replay(program, keeps))

    run = functools.partial(_replay, body, keeps)
    if equation.primitive.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(lambda *arrays: run(*arrays))
        with_jvp.defjvp(lambda *pairs: wide(lambda: jax.jvp(original, *pairs)))
        return with_jvp(*operands)

    def backward(arrays: Sequence[Any], gradients: Sequence[Any]) -> Any:
        narrow = [(x, var.aval) for x, var in zip(gradients, equation.outvars, strict=True)]
        return wide(lambda: jax.vjp(original, *arrays)[1]([_as_type(*pair) for pair in narrow]))

    with_vjp = jax.custom_vjp(lambda *arrays: run(*arrays))
    with_vjp.defvjp(lambda *arrays: (with_vjp(*arrays), arrays), backward)
    return with_vjp(*operands)
