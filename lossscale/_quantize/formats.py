"""Number formats, and the recipes that say which of them a layer's three matmuls use."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lossscale._util.types import BFLOAT16, FLOAT16, FLOAT32


class Format(NamedTuple):
    """A narrow type, and how an array is scaled to fit it.

    Attributes:
        top: Scaling brings the array's size just below `2**top`. None does not scale.
        by_norm: The size is the Frobenius norm, and otherwise the largest magnitude.
    """

    dtype: np.dtype
    top: int | None = None
    by_norm: bool = False

    @property
    def is_scaled(self) -> bool:
        return self.top is not None

    @property
    def is_eight_bit(self) -> bool:
        return self.dtype.itemsize == 1


E4M3 = Format(np.dtype(jnp.float8_e4m3fn), top=8)
E5M2 = Format(np.dtype(jnp.float8_e5m2), top=15)
INT8 = Format(np.dtype(np.int8), top=7)
# No entry of a product exceeds the product of its operands' norms, so a sum of any length fits a float16 result.
FLOAT16_BY_NORM = Format(FLOAT16, top=8, by_norm=True)
# This keeps smaller values beside the largest, and needs a float32 result.
FLOAT16_BY_LARGEST = Format(FLOAT16, top=15)


class Scales(enum.Enum):
    """What has a scale of its own."""

    TENSOR = "per tensor"
    MATRIX = "per expert"
    ROW = "per row"


class Recipe(NamedTuple):
    """How a layer's three matmuls run. The two of the backward pass reuse the forward one's narrow operands.

    Attributes:
        operands: The format of the layer's input and of its weight.
        gradient: The format of the gradient of its result.
        results: The types of the gradients of the left and the right operand, and of the forward result.
        rotates: The operands are rotated along their contraction, which spreads outliers.
    """

    operands: Format
    gradient: Format
    results: tuple[Any, ...]
    scales: Scales = Scales.TENSOR
    rotates: bool = False


def unscaled(dtype: np.dtype) -> Recipe:
    return Recipe(Format(dtype), Format(dtype), (dtype,) * 3)


# By the name of the operands' type and the `scaling` argument.
SCALED_RECIPES = {
    ("float16", "per_tensor"): Recipe(FLOAT16_BY_NORM, FLOAT16_BY_NORM, (FLOAT16,) * 3),
    ("float16", "per_row"): Recipe(FLOAT16_BY_LARGEST, FLOAT16_BY_LARGEST, (FLOAT32,) * 3, Scales.ROW),
    ("float8", "per_tensor"): Recipe(E4M3, E5M2, (BFLOAT16,) * 3),
    ("float8", "per_row"): Recipe(E4M3, E4M3, (BFLOAT16,) * 3, Scales.ROW),
    ("int8", "per_row"): Recipe(INT8, INT8, (BFLOAT16,) * 3, Scales.ROW, rotates=True),
}
