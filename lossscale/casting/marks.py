"""`full_precision` and `half_precision`, with which code marks its own parts while an autocast traces it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from lossscale._jax import frames
from lossscale._util.checks import check_callable
from lossscale._util.nnx_graph import is_node
from lossscale._util.trees import PyTree, is_array, widen
from lossscale._util.types import Arguments, Result
from lossscale.casting._trace import scopes
from lossscale.casting._trace.regions import Region
from lossscale.casting.settings import Settings


class Place(NamedTuple):
    """Where the innermost autocast is, in the function that it is tracing."""

    settings: Settings
    region: Region


# A jitted function starts with an empty name stack, and JAX caches its trace. These reach into it and key the cache.
_inside_full_precision = jax.make_user_context(default_value=False)
_kernel_dtype = jax.make_user_context(default_value=None)
_place: contextvars.ContextVar[Place | None] = contextvars.ContextVar("place", default=None)


@overload
def full_precision() -> "contextlib._GeneratorContextManager[None]": ...
@overload
def full_precision(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]: ...
def full_precision(fn: Callable[..., Any] | None = None) -> Any:
    """A region that `autocast` leaves in float32, at every level. Also a decorator, with or without parentheses.

    `x.astype(jnp.float32)` cannot do this: on a float32 value it leaves nothing for autocast to see.

    Args:
        fn: A function to mark whole.

    Returns:
        The marked function or, without `fn`, a context manager that also works as a decorator.

    Examples:
        >>> import jax.numpy as jnp
        >>> from lossscale import autocast
        >>> def model(x):
        ...     hidden = x @ x
        ...     with full_precision():
        ...         return hidden @ hidden
        >>> float(autocast(model)(jnp.full((2, 2), 16.0))[0, 0])
        524288.0
    """
    if fn is None:
        return _full_precision_region()
    check_callable(fn)
    return _full_precision_region()(fn)


@contextlib.contextmanager
def _full_precision_region() -> Iterator[None]:
    with jax.named_scope(scopes.FullPrecisionScope("full_precision")), _inside_full_precision(True):
        yield


def half_precision(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a function that must be traced in half precision, such as a fused attention kernel.

    While an autocast traces it, its floating arrays arrive in the compute dtype and its floating results go back to
    float32. Outside autocast, and where denied, it does nothing.

    Args:
        fn: A function of arrays, or of pytrees of them. Arrays that it closes over are not cast.

    Returns:
        The marked function.

    Examples:
        >>> from lossscale import autocast
        >>> @half_precision
        ... def kernel(x):
        ...     print(x.dtype)
        ...     return x @ x
        >>> autocast(kernel, "mixed_bfloat16")(jnp.eye(2)).dtype.name
        bfloat16
        'float32'
    """
    check_callable(fn)

    @functools.wraps(fn, updated=())
    def half_precision_fn(*args: Any, **kwargs: Any) -> Any:
        place = None if inside_full_precision() else _present_place()
        dtype = place.settings.kernel_dtype_in(place.region.at_line(frames.callers_line())) if place else None
        if dtype is None:
            return fn(*args, **kwargs)
        with jax.named_scope(scopes.HalfPrecisionScope.of("half_precision", dtype)):
            args, kwargs = _narrow((args, kwargs), dtype)
        with jax.named_scope(scopes.DecidedScope("half_precision")), tracing_at(None):
            result = fn(*args, **kwargs)
        return widen(result)

    return half_precision_fn


def _narrow(tree: PyTree, dtype: Any) -> PyTree:
    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree, is_leaf=is_node)


def inside_full_precision() -> bool:
    return bool(_inside_full_precision.value)


@contextlib.contextmanager
def tracing_at(place: Place | None) -> Iterator[None]:
    """Tells `half_precision` where it is. None is outside every autocast."""
    dtype = place.settings.kernel_dtype_in(place.region) if place else None
    token = _place.set(place)
    try:
        with _kernel_dtype(None if dtype is None else dtype.name):
            yield
    finally:
        _place.reset(token)


@contextlib.contextmanager
def module_scope(scope: scopes.ModuleScope) -> Iterator[None]:
    place = _present_place()
    inside = Place(place.settings, place.region.enter_scope(scope)) if place else None
    with jax.named_scope(scope), tracing_at(inside):
        yield


def _present_place() -> Place | None:
    """The place of the innermost module call, and the scopes opened since."""
    place = _place.get()
    if place is None:
        return None
    entries = source_info_util.current_name_stack().stack
    modules = [index for index, entry in enumerate(entries) if isinstance(entry.name, scopes.ModuleScope)]
    return Place(place.settings, place.region.enter(entries[modules[-1] + 1 :] if modules else entries))
