"""How one matmul of narrow arrays is handed to XLA."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from lossscale._jax import jaxprs, primitives
from lossscale._util.types import BFLOAT16, FLOAT32

# More products of ±127 than this could wrap an int32 sum.
_MOST_INT8_TERMS = (2**31 - 1) // 127**2


def multiply(equation: Any, operands: Sequence[Any], dtype: Any, *, is_gradient: bool = False) -> Any:
    """A matmul or convolution on narrow operands, with a result of this type."""
    left, right, *indices = operands
    if left.dtype == jnp.int8:
        terms = primitives.contraction_length(equation)
        if isinstance(terms, int) and terms <= _MOST_INT8_TERMS:
            return jaxprs.bind(equation, operands, preferred_element_type=jnp.dtype(jnp.int32))[0].astype(dtype)
        # Bfloat16 holds every int8 exactly, and its products add up in float32.
        operands = [left.astype(BFLOAT16), right.astype(BFLOAT16), *indices]
        return jaxprs.bind(equation, operands, preferred_element_type=FLOAT32)[0].astype(dtype)
    # At the default precision cuBLASLt adds float8 products up in less than float32, which long sums cannot afford.
    exact = {"precision": (lax.Precision.HIGHEST,) * 2} if is_gradient and left.dtype.itemsize == 1 else {}
    return jaxprs.bind(equation, operands, preferred_element_type=dtype, **exact)[0]
