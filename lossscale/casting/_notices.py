"""Warnings for what the user asked of autocast and does not get."""

from collections.abc import Iterator
from typing import Any

import jax

from lossscale._jax import frames, jaxprs, primitives
from lossscale._util.trees import is_narrow
from lossscale.casting._decide.decide import Decision
from lossscale.casting._decide.graph import Body, Graph, Node
from lossscale.casting._decide.verdicts import Reason, Verdicts
from lossscale.casting.settings import Settings

_COUNT_AS_NARROWED = {Reason.NARROWED, Reason.ALREADY_NARROW}


def warn_of_what_stays_wide(graph: Graph, verdicts: Verdicts, settings: Settings) -> bool:
    """Returns whether it warned."""
    messages = list(dict.fromkeys(_messages(graph.body, verdicts, settings)))
    for message in messages:
        frames.warn(message)
    return bool(messages)


def warn_of_whole_call(graph: Graph, verdicts: Verdicts, decisions: dict[Node, Decision], settings: Settings) -> None:
    has_warned = warn_of_what_stays_wide(graph, verdicts, settings)
    precision = jax.default_matmul_precision.value
    if Reason.PRECISION in verdicts.values() and precision not in (None, "default", "bfloat16"):
        frames.warn(
            f"autocast leaves matmuls in float32 while jax.default_matmul_precision is {precision!r}. "
            "Unset it, and mark what must be precise with lossscale.full_precision()."
        )
    elif not has_warned and not _narrowed_anything(verdicts, decisions):
        reasons = "; ".join(dict.fromkeys(reason.value for reason in verdicts.values()))
        cause = f"each matmul stays as it is ({reasons})" if reasons else "it found no matmul or convolution"
        frames.warn(
            f"autocast narrowed nothing to {settings.policy.compute_dtype}: {cause}. "
            "Wrap the function that calls the model, or pass enabled=False. lossscale.explain lists every matmul."
        )


def _narrowed_anything(verdicts: Verdicts, decisions: dict[Node, Decision]) -> bool:
    def is_narrowed(node: Node, decision: Decision) -> bool:
        return node.region.decided or decision.held != tuple(tensor.dtype for tensor in node.outputs)

    reasons = set(verdicts.values())
    return bool(reasons & {*_COUNT_AS_NARROWED, Reason.DECIDED}) or any(is_narrowed(*x) for x in decisions.items())


def _messages(body: Body, verdicts: Verdicts, settings: Settings) -> Iterator[str]:
    for node in body.nodes:
        if node.region.decided:
            continue
        if node.region.half_precision not in (None, settings.kernel_dtype_in(node.region)):
            yield _half_precision_message(node)
        elif node.name == "pallas_call":
            if settings.rules_in(node.region) and node.uses_any(primitives.MATMULS) and _takes_float32(node):
                yield _kernel_message(node)
        elif node.name not in primitives.ENTERED:
            if any(verdicts.get(part) is Reason.OPAQUE for part in (node, *node.descendants())):
                yield _opaque_message(node)
        else:
            for inner in node.bodies:
                yield from _messages(inner, verdicts, settings)


def _takes_float32(node: Node) -> bool:
    """A kernel that gets half-precision operands may still take a float32 bias or sum."""
    dtypes = [tensor.dtype for tensor in node.inputs if tensor.dtype is not None]
    return any(tensor.is_float32 for tensor in node.inputs) and not any(map(is_narrow, dtypes))


def _where(node: Node) -> str:
    line = frames.user_line(node.source)
    return (f" in {node.region.path}" if node.region.path else "") + (f" at {line}" if line else "")


def _kernel_message(node: Node) -> str:
    params: Any = node.equation.params
    name = params.get("name") or jaxprs.open_up(params["jaxpr"])[0].debug_info.func_name
    return (
        f"The Pallas kernel {name!r} receives float32, so its matmuls stay in float32 under autocast. "
        "Decorate the function that calls it with lossscale.half_precision, or deny it if that is meant."
    )


def _opaque_message(node: Node) -> str:
    remedy = "Call autocast inside that function, or decorate it with lossscale.half_precision"
    if node.name == "call_hi_primitive":
        remedy = "Turn off jax_remat3, jax_custom_jvp3 and jax_custom_vjp3, or call autocast inside that function"
    return (
        f"autocast cannot enter the opaque primitive {node.name}{_where(node)}, so its matmuls stay in float32. "
        f"{remedy}. If float32 is meant, mark it with lossscale.full_precision()."
    )


def _half_precision_message(node: Node) -> str:
    return (
        f"A half_precision function{_where(node)} was traced in {node.region.half_precision}, before autocast could "
        "see that allow, deny or overrides name it from outside a jit, scan or checkpoint. "
        "Name a module or line inside that transformation, or use lossscale.full_precision()."
    )
