"""Which matmuls are narrowed, and the reason for each that is not."""

import enum
from collections.abc import Iterator

import jax.numpy as jnp

from lossscale._jax import primitives
from lossscale._util.types import FLOAT32
from lossscale.casting._decide.graph import Body, Graph, Node, Tensor, reach
from lossscale.casting.settings import Rules, Settings


class Reason(enum.Enum):
    """Why a matmul runs as it does. `explain` prints these."""

    NARROWED = "narrowed"
    OVERRIDDEN = "set by overrides"
    LOGITS = "attention logits: float32 result"
    BATCHED = "batched: float32 result"
    SCALED = "scaled per tensor"
    FLOAT8 = "dense, scaled per tensor"
    NO_FLOAT8_ATTENTION = "no float8: attention, or the logits of a softmax"
    NO_FLOAT8_CONVOLUTION = "no float8: a convolution"
    NO_FLOAT8_BATCHED = "no float8: batched or ragged"
    NO_FLOAT8_WEIGHT = "no float8: neither operand is a weight"
    NO_FLOAT8_SIZE = "no float8: the weight's dimensions are not multiples of 16"
    NO_FLOAT8_LAST = "no float8: it feeds the loss or the result"
    ALREADY_NARROW = "already in half precision"
    DECIDED = "set by half_precision or an inner autocast"
    DENIED = "denied, or in full_precision()"
    NOT_ALLOWED = "not in allow"
    FULL_POLICY = "the policy or level narrows nothing"
    OTHER_DTYPE = "its operands are not float32"
    PRECISION = "it asks for a precision"
    VECTOR_PRODUCT = "an outer or inner product"
    ROUTINE = "in a numerical routine of JAX"
    TOLERANCE_LOOP = "in a while loop that ends on a comparison of its floats"
    KERNEL = "in a Pallas kernel"
    OPAQUE = "in a primitive that autocast cannot enter"


Verdicts = dict[Node, Reason]


def judge(graph: Graph, settings: Settings) -> Verdicts:
    """The reason for every matmul of a graph. Those that are `Reason.NARROWED` can be."""
    return dict(_judge_body(graph.body, settings, None))


def _judge_body(body: Body, settings: Settings, inherited: Reason | None) -> Iterator[tuple[Node, Reason]]:
    for node in body.nodes:
        if node.is_matmul or primitives.is_unreadable_matmul(node.equation):
            yield node, _judge_matmul(node, settings, inherited)
        elif node.bodies:
            reason = inherited or _reason_to_stay_whole(node)
            for inner in node.bodies:
                yield from _judge_body(inner, settings, reason)


def _judge_matmul(node: Node, settings: Settings, inherited: Reason | None) -> Reason:
    region = node.region
    if region.decided:
        return Reason.DECIDED
    if region.denied:
        return Reason.DENIED
    if settings.rules_in(region) is Rules.NOTHING:
        if region.override:
            return Reason.OVERRIDDEN
        return Reason.NOT_ALLOWED if region.lists.allow and settings.narrows else Reason.FULL_POLICY
    if not node.is_matmul:
        return Reason.OPAQUE if any(tensor.is_float32 for tensor in node.inputs) else Reason.OTHER_DTYPE
    operand_types = {tensor.dtype for tensor in node.inputs[:2]}
    if operand_types == {settings.dtype_in(region)}:
        return Reason.ALREADY_NARROW
    if not operand_types <= {FLOAT32, settings.dtype_in(region)}:
        return Reason.OTHER_DTYPE
    if inherited is Reason.ROUTINE or primitives.is_numerical_routine(node.equation):
        return Reason.ROUTINE
    if primitives.asks_for_precision(node.equation):
        return Reason.PRECISION
    if primitives.is_vector_product(node.equation):
        return Reason.VECTOR_PRODUCT
    return inherited or Reason.NARROWED


def _reason_to_stay_whole(node: Node) -> Reason | None:
    if not node.uses_any(primitives.MATMULS):
        return None
    if node.name == "pallas_call":
        return Reason.KERNEL
    if primitives.is_numerical_routine(node.equation):
        return Reason.ROUTINE
    # A solver's derivative rule must see the same steps as the solver, so the two stay whole together.
    has_own_derivative = node.name in primitives.CUSTOM_CALLS or node.name not in primitives.PASS_OPERANDS
    if any(map(_is_tolerance_loop, node.descendants() if has_own_derivative else [node])):
        return Reason.TOLERANCE_LOOP
    return None if node.name in primitives.ENTERED else Reason.OPAQUE


def _is_tolerance_loop(node: Node) -> bool:
    """Whether rounding could keep a loop from ending. A choice, such as of the next token, is no tolerance."""
    if node.name != "while" or not node.entries:
        return False
    entries = set(node.entries)

    def sources(tensor: Tensor) -> Iterator[Tensor]:
        is_integer = tensor.dtype is not None and jnp.issubdtype(tensor.dtype, jnp.integer)
        for producer in tensor.producers:
            is_choice = is_integer and producer.uses_any(primitives.CHOICES)
            is_nan_test = producer.name == "ne" and producer.inputs[0] is producer.inputs[1]
            if not (producer in entries or is_choice or is_nan_test or producer.name == "is_finite"):
                yield from producer.inputs

    deciding = reach(node.bodies[1].outputs, sources)
    return any(producer.uses_any(primitives.MATMULS) for tensor in deciding for producer in tensor.producers)
