"""Dtypes, and the type variables with which a wrapped function keeps its signature and a tree its type."""

from typing import ParamSpec, TypeVar

import numpy as np

FLOAT32 = np.dtype(np.float32)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
State = TypeVar("State")
Tree = TypeVar("Tree")
