"""Dtype policies: which types parameters are stored, computed and returned in."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lossscale import _nnx_graph
from lossscale._checks import describe, nearest
from lossscale._trees import OVERWRITE_WITH_GRADIENT, PyTree, is_array, path_name, widen
from lossscale.casting import paths

_DTYPES = {
    **dict.fromkeys(["float16", "f16"], jnp.float16),
    **dict.fromkeys(["bfloat16", "bf16"], jnp.bfloat16),
    **dict.fromkeys(["float32", "f32", "full"], jnp.float32),
    **dict.fromkeys(["float64", "f64"], jnp.float64),
}
_DTYPE_NAMES = (*_DTYPES, "half")
_MIXED = {"mixed_float16": jnp.float16, "mixed_bfloat16": jnp.bfloat16, "mixed_float8": jnp.bfloat16}
_KEYS = {
    "params": "params",
    "p": "params",
    "compute": "compute",
    "c": "compute",
    "output": "output",
    "o": "output",
}
_STATISTICS = frozenset({"batch_stats", OVERWRITE_WITH_GRADIENT})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes of stored parameters, of computation and of results.

    The three casts take linen variables, NNX modules or states, or any pytree, and return a copy. They
    touch floating arrays only. Batch statistics and the paths or globs in `keep` stay float32.

    Examples:
        >>> tree = {"dense": jnp.ones(1), "norm": jnp.ones(1), "step": jnp.array(3)}
        >>> cast = get_policy("mixed_float16").cast_to_compute(tree, keep="norm")
        >>> [leaf.dtype.name for leaf in cast.values()]
        ['float16', 'float32', 'int32']
    """

    param_dtype: Any
    compute_dtype: Any
    output_dtype: Any

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _dtype(field.name, getattr(self, field.name)))

    def cast_to_param(self, tree: PyTree, keep: str | Iterable[str] = ()) -> PyTree:
        """`tree` in `param_dtype`."""
        return _cast(tree, self.param_dtype, keep)

    def cast_to_compute(self, tree: PyTree, keep: str | Iterable[str] = ()) -> PyTree:
        """`tree` in `compute_dtype`."""
        return _cast(tree, self.compute_dtype, keep)

    def cast_to_output(self, tree: PyTree, keep: str | Iterable[str] = ()) -> PyTree:
        """`tree` in `output_dtype`."""
        return _cast(tree, self.output_dtype, keep)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={dtype}' for name, dtype in vars(self).items())})"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Float8Policy(Policy):
    """The policy "mixed_float8". It casts as "mixed_bfloat16" does, and autocast runs dense matmuls in float8."""


def get_policy(policy: str | Policy) -> Policy:
    """The policy with a Keras name or a jmp string. A `Policy` gives itself.

    "mixed_float16" and "mixed_bfloat16" store and return float32. "mixed_float8" is "mixed_bfloat16" with
    dense matmuls in float8 under `autocast`. A dtype's name uses it for all three.
    In "params=float32,compute=float16,output=float32", or "p=f32,c=f16", params default to float32,
    compute to params, and output to compute.

    Examples:
        >>> get_policy("p=f32,c=bf16,o=f32") == get_policy("mixed_bfloat16")
        True
    """
    if isinstance(policy, Policy):
        return policy
    if not isinstance(policy, str):
        raise TypeError(f"policy must be a Policy or a string, got {describe(policy)}. {_valid_policies()}")
    name = policy.strip().lower()
    if name in _MIXED:
        return (Float8Policy if name == "mixed_float8" else Policy)(jnp.float32, _MIXED[name], jnp.float32)
    if name in _DTYPE_NAMES:
        return Policy(name, name, name)
    given: dict[str, str] = {}
    for part in name.split(","):
        key, _, dtype = (text.strip() for text in part.partition("="))
        if key not in _KEYS or not dtype:
            raise ValueError(f"Unknown policy {policy!r}.{nearest(name, [*_MIXED, *_DTYPES])} {_valid_policies()}")
        if _KEYS[key] in given:
            raise ValueError(f"The policy {policy!r} sets {_KEYS[key]} twice. Set it once.")
        given[_KEYS[key]] = dtype
    params = given.get("params", "float32")
    compute = given.get("compute", params)
    return Policy(params, compute, given.get("output", compute))


def _valid_policies() -> str:
    return (
        f"Use one of {[*_MIXED, 'float16', 'bfloat16', 'float32', 'float64']}, "
        "or a string such as 'params=float32,compute=float16,output=float32'."
    )


def _dtype(name: str, value: Any) -> np.dtype:
    if isinstance(value, str) and value == "half":
        return jnp.dtype(jnp.bfloat16 if jax.default_backend() == "tpu" else jnp.float16)
    try:
        dtype = jnp.dtype(_DTYPES[value] if isinstance(value, str) else value)
        if value is not None and dtype.name in _DTYPES:
            return dtype
    except (KeyError, TypeError):
        pass
    raise ValueError(f"{name}={value!r} is not a dtype that a policy can use. Use one of {list(_DTYPE_NAMES)}.")


def is_statistic_path(path: str) -> bool:
    return not _STATISTICS.isdisjoint(path.split("/"))


def _cast(tree: PyTree, dtype: np.dtype, keep: Any) -> PyTree:
    patterns = paths.as_tuple(keep)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"keep takes paths such as 'encoder/*/norm', got {list(patterns)}. Name modules by path.")
    seen: list[str] = []

    def cast_leaf(path: str, leaf: Any) -> Any:
        if not (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return leaf
        names = (path, path.removeprefix("params/"))  # a module's path omits linen's collection
        seen.extend(names)
        kept = is_statistic_path(path) or any(paths.covers(p, name) for p in patterns for name in names)
        return widen(leaf) if kept else leaf.astype(dtype)

    def cast_node(key_path: Any, node: Any) -> Any:
        path = path_name(key_path)
        if not _nnx_graph.is_node(node):
            return cast_leaf(path, node)
        for inner_path, variable in _nnx_graph.walk(node):
            if _nnx_graph.is_parameter(variable):
                variable.set_raw_value(cast_leaf(paths.join(path, inner_path), variable.get_raw_value()))
        return node

    result = jax.tree.map_with_path(cast_node, _nnx_graph.clone(tree), is_leaf=_nnx_graph.is_node)
    paths.warn_unmatched("keep", patterns, seen)
    return result
