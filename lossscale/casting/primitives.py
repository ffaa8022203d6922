"""What autocast knows about JAX's primitives. One that is in no list here runs as it was traced."""

from typing import Any

import numpy as np
from jax import lax


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = _names("dot_general ragged_dot_general conv_general_dilated")

# These only move or pick values, so they run in whatever type their operand has.
MOVES = _names(
    "reshape transpose broadcast_in_dim squeeze slice dynamic_slice rev split unstack tile copy stop_gradient "
    "sharding_constraint reshard pvary name reduce_max reduce_min reduce_window_max reduce_window_min"
)
# These give values within [-1, 2] whatever they are given.
BOUNDED = _names("tanh logistic erf erfc sin cos sign")
# These are as safe in half precision as their operands are.
PLAIN = BOUNDED | _names(
    "add add_any sub mul div neg abs max min clamp select_n concatenate stack pad dynamic_update_slice"
)
# These leave half precision's range, or gather rounding error, for ordinary operands.
RANGE_SENSITIVE = _names(
    "exp exp2 expm1 log log1p pow integer_pow square sqrt rsqrt cbrt sinh cosh tan "
    "reduce_sum reduce_prod reduce_window_sum cumsum cumprod cumlogsumexp"
)
# These run as traced and cost little to run again. A gather's gradient is a long sum, so it is never narrowed.
OTHER_CHEAP = _names("convert_element_type gather iota eq ne lt le gt ge and or not is_finite reduce_and reduce_or")
CHEAP = MOVES | PLAIN | RANGE_SENSITIVE | OTHER_CHEAP

# The backward pass keeps no floating operand of these.
LINEAR = (MOVES - _names("reduce_max reduce_min reduce_window_max reduce_window_min")) | _names(
    "add add_any sub neg concatenate stack pad reduce_sum convert_element_type gather iota"
)

CUSTOM_CALLS = _names("custom_jvp_call custom_vjp_call")
PLAIN_CALLS = _names("jit closed_call")


def is_opaque_call(equation: Any) -> bool:
    """Whether it hides a user's function. Others of its kind, such as `searchsorted`, hold no program."""
    parts = equation.params.values() if equation.primitive.name == "call_hi_primitive" else ()
    return any(hasattr(part, "jaxpr") or hasattr(part, "traced") for part in parts)


def asks_for_precision(equation: Any) -> bool:
    """Whether a matmul has a `precision`, as those inside `pinv`, `expm` and `lstsq` do."""
    precision = equation.params.get("precision")
    parts = precision if isinstance(precision, tuple) else (precision,)
    return any(part not in (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT) for part in parts)


def is_narrowable_matmul(equation: Any) -> bool:
    name = equation.primitive.name
    if name not in MATMULS or asks_for_precision(equation):
        return False
    if name != "dot_general":
        return True
    # An outer product (rotary positions) or an inner one (a norm) gains nothing and loses accuracy.
    (contracting, _), (batch, _) = equation.params["dimension_numbers"]
    shape = equation.invars[0].aval.shape
    return any(shape[axis] != 1 for axis in contracting) and equation.outvars[0].aval.ndim > len(batch)


def is_batched_dot(equation: Any) -> bool:
    return equation.primitive.name == "dot_general" and bool(equation.params["dimension_numbers"][1][0])


def expands(equation: Any) -> bool:
    """Whether the result is larger than each operand, as attention logits are for long sequences."""
    sizes = [np.prod(var.aval.shape) for var in (*equation.outvars, *equation.invars)]
    return all(isinstance(size, np.number) for size in sizes) and sizes[0] > max(sizes[1:])
