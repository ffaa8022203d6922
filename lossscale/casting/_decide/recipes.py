"""In which formats a narrowed matmul runs, and whether its result is float32."""

import math
from typing import NamedTuple

import numpy as np

from lossscale._jax import primitives
from lossscale._quantize import formats
from lossscale._quantize.formats import Format
from lossscale._quantize.product import Recipe
from lossscale._util.types import FLOAT32
from lossscale.casting._decide.flow import Flow
from lossscale.casting._decide.graph import Node, Tensor
from lossscale.casting._decide.verdicts import Reason
from lossscale.casting.policy import Float8Policy
from lossscale.casting.settings import LEVELS, Rules, Settings

# Tensor cores take float8 in tiles of this size.
_FLOAT8_TILE = 16


class Choice(NamedTuple):
    recipe: Recipe
    reason: Reason


def choose(node: Node, flow: Flow, settings: Settings) -> Choice:
    region = node.region
    dtype, wide_because = settings.dtype_in(region), _reason_for_wide_result(node, flow, settings)
    reason = wide_because or (Reason.OVERRIDDEN if region.override else Reason.NARROWED)
    forms = [Format(dtype)] * 3
    if settings.scales_float16_in(region):
        forms = [formats.SCALED_FLOAT16._replace(is_probabilities=flow.is_softmax(x)) for x in node.inputs[:2]]
        forms, reason = [*forms, formats.SCALED_FLOAT16], Reason.SCALED
    elif isinstance(settings.policy_in(region), Float8Policy):
        reason = _reason_against_float8(node, flow) or Reason.FLOAT8
        if reason is Reason.FLOAT8:
            forms = [*(formats.E4M3._replace(staged=flow.is_computed(x)) for x in node.inputs[:2]), formats.E5M2]
    # Without an operand that is plainly a weight, either may be one that was computed.
    weights = _given_operands(node, flow) or ([] if primitives.is_batched_dot(node.equation) else node.inputs[:2])
    wide_gradients = weights if settings.reduce_dtype == FLOAT32 or reason is Reason.FLOAT8 else []
    gradients = [FLOAT32 if tensor in wide_gradients else dtype for tensor in node.inputs[:2]]
    return Choice(Recipe(tuple(forms), (*gradients, FLOAT32 if wide_because else dtype)), reason)


def _reason_for_wide_result(node: Node, flow: Flow, settings: Settings) -> Reason | None:
    """Attention logits overflow float16, and a softmax magnifies their rounding error in either type."""
    if not node.outputs[0].is_float32 or settings.rules_in(node.region) is Rules.EVERYTHING:
        return None
    is_wanted = settings.dtype_in(node.region) == np.float16 or LEVELS[settings.level].wide_bfloat16_logits
    if not is_wanted:
        return None
    if flow.is_logits(node.outputs[0]):
        return Reason.LOGITS
    # An average under probabilities is no larger than its terms.
    if not primitives.is_batched_dot(node.equation) or any(map(flow.is_probabilities, node.inputs)):
        return None
    return Reason.BATCHED


def _reason_against_float8(node: Node, flow: Flow) -> Reason | None:
    if node.name == "conv_general_dilated":
        return Reason.NO_FLOAT8_CONVOLUTION
    if flow.is_logits(node.outputs[0]) or any(map(flow.is_probabilities, node.inputs)):
        return Reason.NO_FLOAT8_ATTENTION
    if node.name != "dot_general" or primitives.is_batched_dot(node.equation):
        return Reason.NO_FLOAT8_BATCHED
    weight = _weight(node, flow)
    if weight is None:
        return Reason.NO_FLOAT8_WEIGHT
    depth = primitives.contraction_length(node.equation)
    if not depth or depth % _FLOAT8_TILE or math.prod(weight.shape) // depth % _FLOAT8_TILE:
        return Reason.NO_FLOAT8_SIZE
    if not node.region.override and node.outputs[0] not in flow.to_any_matmul:
        return Reason.NO_FLOAT8_LAST
    return None


def _given_operands(node: Node, flow: Flow) -> list[Tensor]:
    return [tensor for tensor in node.inputs[:2] if tensor not in flow.from_matmul]


def _weight(node: Node, flow: Flow) -> Tensor | None:
    given = _given_operands(node, flow)
    candidates = [tensor for tensor in given if not flow.is_computed(tensor)] or given
    if len(candidates) < 2:
        return next(iter(candidates), None)
    # A first layer's data looks like a weight. That is on the right, except in `weight @ x` for a vector x.
    left, right = candidates
    _, right_axes = node.equation.params["dimension_numbers"][0]
    return left if len(left.shape) == 2 and tuple(right_axes) == (len(right.shape) - 1,) else right
