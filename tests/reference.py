"""What O1 means, as an interpreter that is short enough to check by eye. It casts matmuls and nothing else."""

import jax
import jax.numpy as jnp
from jax.extend import core


def only_matmuls(fn, dtype):
    """`fn` with each matmul's operands and result rounded. JAX's derivatives of the casts round the backward pass."""

    def cast_fn(*args):
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), run(program, dtype, *jax.tree.leaves(args)))

    return cast_fn


def run(program, dtype, *inputs):
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(atom):
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = run_equation(equation, dtype, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def run_equation(equation, dtype, operands):
    primitive, params = equation.primitive, equation.params
    if primitive.name in ("dot_general", "conv_general_dilated"):
        narrow = [jnp.asarray(operand, dtype) for operand in operands]
        return [primitive.bind(*narrow, **{**params, "preferred_element_type": dtype}).astype(jnp.float32)]
    if primitive.name == "jit":
        return run(params["jaxpr"], dtype, *operands)
    if primitive.name == "scan":
        body = params["jaxpr"]
        params = {**params, "jaxpr": jax.make_jaxpr(lambda *xs: run(body, dtype, *xs))(*body.in_avals)}
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]
