"""Recognising a softmax. JAX 0.10 writes it out, and JAX 0.12 gives it a derivative rule."""

from typing import NamedTuple

from lossscale._jax import jaxprs, primitives
from lossscale.casting._decide.graph import Node, Tensor


class Softmax(NamedTuple):
    """A softmax over `axes` of the logits, after these transposes, which `vmap` may have added."""

    logits: Tensor
    axes: tuple[int, ...]
    transposes: tuple[tuple[int, ...], ...] = ()


def softmax_of(node: Node) -> Softmax | None:
    """The softmax that ends in this node."""
    if node.name == "div":
        return _written_out(node)
    is_call = node.name == "custom_jvp_call" and len(node.inputs) == 1 and is_exponential(node)
    return _in_call(node) if is_call else None


def is_exponential(node: Node) -> bool:
    if node.name == "custom_jvp_call":
        return {"exp", "reduce_sum"} <= node.inside and primitives.is_jax_activation(node.equation)
    return node.name in ("exp", "exp2")


def _written_out(division: Node) -> Softmax | None:
    terms, divisor = division.inputs
    exp, spread = terms.producer("exp"), divisor.producer("broadcast_in_dim")
    total = spread.inputs[0].producer("reduce_sum") if spread else None
    if not (exp and spread and total and total.inputs[0] is terms):
        return None
    axes = tuple(total.equation.params["axes"])
    others = tuple(axis for axis in range(len(terms.shape)) if axis not in axes)
    return Softmax(exp.inputs[0], axes) if tuple(spread.equation.params["broadcast_dimensions"]) == others else None


def _in_call(call: Node) -> Softmax | None:
    body, _ = jaxprs.open_up(call.equation.params["call_jaxpr"])
    by_name = {equation.primitive.name: equation for equation in body.eqns}
    if not {"sub", "reduce_sum", "div"} <= by_name.keys() or body.outvars != by_name["div"].outvars:
        return None
    producers = {var: equation for equation in body.eqns for var in equation.outvars}
    logits, transposes = by_name["sub"].invars[0], []
    while logits in producers and producers[logits].primitive.name == "transpose":
        transposes.append(tuple(producers[logits].params["permutation"]))
        logits = producers[logits].invars[0]
    is_plain = logits is body.invars[0] and by_name["div"].invars[0] is by_name["reduce_sum"].invars[0]
    axes = tuple(by_name["reduce_sum"].params["axes"])
    return Softmax(call.inputs[0], axes, tuple(reversed(transposes))) if is_plain else None
