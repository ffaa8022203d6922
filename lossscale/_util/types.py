"""Dtypes, and the type variables with which a wrapped function keeps its signature and a tree its type."""

from typing import ParamSpec, TypeVar

import jax.numpy as jnp
import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(jnp.bfloat16)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
State = TypeVar("State")
Tree = TypeVar("Tree")
