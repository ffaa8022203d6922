"""Rebuilding an equation that holds programs, with those programs autocast and their types unchanged."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core

from lossscale import _jaxprs
from lossscale._trees import PyTree


class Caster(Protocol):
    """Autocast at one place in a program."""

    def run(self, program: Any, *args: Any) -> list[Any]:
        """Runs a jaxpr, open or closed."""

    def call(self, fn: Callable[[], PyTree]) -> PyTree:
        """Traces and runs a function."""


def _control_flow(caster: Caster, equation: Any, *args: Any) -> list[Any]:
    # Only the bodies are replaced. The other parameters of scan differ between JAX versions.
    def retrace(param: Any) -> Any:
        if isinstance(param, tuple):
            return tuple(map(retrace, param))
        return jax.make_jaxpr(functools.partial(caster.run, param))(*param.in_avals)

    bodies = equation.params.keys() & {"jaxpr", "call_jaxpr", "branches", "cond_jaxpr", "body_jaxpr"}
    return _jaxprs.bind(equation, args, **{name: retrace(equation.params[name]) for name in sorted(bodies)})


def _checkpoint(caster: Caster, equation: Any, *args: Any) -> list[Any]:
    params = equation.params
    body = functools.partial(caster.run, params["jaxpr"])
    return jax.checkpoint(body, policy=params["policy"], prevent_cse=params["prevent_cse"])(*args)


def _shard_map(caster: Caster, equation: Any, *args: Any) -> list[Any]:
    params = equation.params
    mapped = jax.shard_map(
        lambda *shards: tuple(caster.run(params["jaxpr"], *shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return list(mapped(*args))


def _original(equation: Any) -> Callable[..., list[Any]]:
    return lambda *args: _jaxprs.bind(equation, args)


def _custom_jvp(caster: Caster, equation: Any, *args: Any) -> list[Any]:
    @jax.custom_jvp
    def function(*args: Any) -> list[Any]:
        return caster.run(equation.params["call_jaxpr"], *args)

    @function.defjvp
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return caster.call(lambda: jax.jvp(_original(equation), primals, tangents))

    return function(*args)


def _custom_vjp(caster: Caster, equation: Any, *args: Any) -> list[Any]:
    @jax.custom_vjp
    def function(*args: Any) -> list[Any]:
        return caster.run(equation.params["call_jaxpr"], *args)

    def forward(*args: Any) -> Any:
        return caster.call(lambda: jax.vjp(_original(equation), *args))

    def backward(pullback: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        grads = caster.call(lambda: pullback(cotangents))
        return tuple(grad if jnp.issubdtype(grad.dtype, jnp.inexact) else None for grad in grads)

    function.defvjp(forward, backward)
    return function(*args)


REBUILDERS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(["jit", "closed_call", "scan", "while", "cond"], _control_flow),
    "remat2": _checkpoint,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}


def is_plain_jit(equation: Any) -> bool:
    """A `jit` that names no sharding or layout, so that inlining it loses nothing."""
    if equation.primitive is not core.primitives.jit_p:
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings) and all(x is None for x in layouts)
