"""How each node of a graph runs. Deciding reads the graph and builds nothing."""

import enum
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lossscale._jax import jaxprs, primitives
from lossscale._quantize import formats
from lossscale._quantize.formats import Format
from lossscale._util import paths
from lossscale._util.types import FLOAT32
from lossscale.casting._decide.flow import Flow
from lossscale.casting._decide.graph import Body, Node, Tensor
from lossscale.casting._decide.recipes import Choice, choose
from lossscale.casting.settings import LEVELS, Rules, Settings

Dtypes = tuple[Any, ...]

# These run in whatever type their operand is held in.
_KEEP_TYPE = primitives.REARRANGES | {"sharding_constraint", "reshard"}
_NARROWED_AT_O3 = primitives.PLAIN | primitives.RANGE_SENSITIVE
_LONG_ROW = 512


class Lowering(enum.Enum):
    AS_TRACED = enum.auto()
    MATMUL = enum.auto()
    NARROW_GATHER = enum.auto()  # it gathers a narrow copy, and its gradient is as traced
    SOFTMAX = enum.auto()  # its derivative needs only its narrow result
    ENTERED = enum.auto()


class Decision(NamedTuple):
    """How one node runs.

    Attributes:
        operands: The type in which it takes each operand.
        results: The type in which it gives each result.
        held: The type in which each result is then held.
        saturated: The operands that may not fit their type and must stay finite, such as a mask of -1e9.
        choice: How a matmul runs, and why.
        gradient: The type in which the gradient of its float32 result is held, if that is narrow.
        format: The format of the narrow copy that a gather moves, or that a softmax's derivative reads.
        left_to_xla: It is part of an attention that stays outside every checkpoint.
        spoils_checkpoint: Recomputation does not pay in its layer.
    """

    lowering: Lowering
    operands: Dtypes
    results: Dtypes
    held: Dtypes
    saturated: tuple[int, ...] = ()
    choice: Choice | None = None
    gradient: Any = None
    format: Format | None = None
    left_to_xla: bool = False
    spoils_checkpoint: bool = False


def decide(flow: Flow, settings: Settings, statistics: Collection[Tensor]) -> dict[Node, Decision]:
    """The decision for every node that autocast reaches. `statistics` are the results that will be stored as state."""
    decider = _Decider(flow, settings, statistics)
    decider.visit(flow.graph.body)
    return decider.decisions


def _traced(tensors: Sequence[Tensor]) -> Dtypes:
    return tuple(tensor.dtype for tensor in tensors)


def _retyped(tensors: Sequence[Tensor], dtype: Any) -> Dtypes:
    return tuple(dtype if tensor.is_float32 else tensor.dtype for tensor in tensors)


def _running_in(dtype: Any, node: Node, lowering: Lowering = Lowering.AS_TRACED) -> Decision:
    results = _retyped(node.outputs, dtype)
    return Decision(lowering, _retyped(node.inputs, dtype), results, results)


class _Decider:
    """Visits nodes in order, since a decision depends on how the operands are held.

    Attributes:
        narrow: The float32 tensors that are held in a half-precision type, with that type.
        may_not_fit: The tensors that O3 leaves in float32 until they meet a narrow one.
    """

    def __init__(self, flow: Flow, settings: Settings, statistics: Collection[Tensor]) -> None:
        self.flow, self.settings, self.level = flow, settings, LEVELS[settings.level]
        self.decisions: dict[Node, Decision] = {}
        self.narrow: dict[Tensor, np.dtype] = {}
        self.may_not_fit: set[Tensor] = set()
        # Libraries other than Flax do not say which of their results are a norm layer's running averages.
        from_norms = (x for x in flow.results if any(node.region.norm for node in x.producers))
        self.updates_statistics = flow.only_serving({*statistics, *filter(flow.is_updated_input, from_norms)})
        loops = (node for node in flow.graph.body.all_nodes() if node.name in primitives.LOOPS)
        self.in_loops = {node for loop in loops for node in loop.descendants()}
        softmaxes = (node for node in flow.graph.order if self._leaves_attention_to_xla(node))
        self.left_to_xla = {node for softmax in softmaxes for node in flow.around_softmax(softmax)}

    def _leaves_attention_to_xla(self, node: Node) -> bool:
        """XLA's own softmax beats recomputing from float32 logits on a GPU, and on a TPU once the rows are long."""
        softmax = self.flow.attention_softmax(node)
        if softmax is None or self.settings.scales_float16_in(node.region):
            return False
        rows = [node.outputs[0].shape[axis] for axis in softmax.axes]
        is_long = any(not isinstance(size, int) or size >= _LONG_ROW for size in rows)
        return self.settings.dtype_in(node.region) == np.float16 or (self.level.wide_bfloat16_logits and is_long)

    def visit(self, body: Body) -> None:
        for node in body.nodes:
            decision = self._decide(node)
            if node in self.updates_statistics or self._rules(node) < Rules.ACTIVATIONS:
                held = decision.held
            else:
                held = tuple(self._held(node, x, dtype) for x, dtype in zip(node.outputs, decision.held, strict=True))
            self.decisions[node] = decision._replace(held=held, left_to_xla=node in self.left_to_xla)
            self._hold([x for x in node.outputs if x not in node.inputs], dict(zip(node.outputs, held, strict=True)))

    def _rules(self, node: Node) -> Rules:
        return Rules.NOTHING if node in self.updates_statistics else self.settings.rules_in(node.region)

    def _held(self, node: Node, tensor: Tensor, dtype: Any) -> Any:
        is_stored = tensor.is_float32 and dtype == FLOAT32 and tensor in self.flow.stored
        return self.settings.dtype_in(node.region) if is_stored else dtype

    def _hold(self, tensors: Sequence[Tensor], dtypes: dict[Tensor, Any]) -> None:
        self.narrow.update((x, dtypes[x]) for x in tensors if x.is_float32 and dtypes[x] != FLOAT32)

    def _as_held(self, tensors: Sequence[Tensor]) -> Dtypes:
        return tuple(self.narrow.get(tensor, tensor.dtype) for tensor in tensors)

    def _decide(self, node: Node) -> Decision:
        rules, dtype = self._rules(node), self.settings.dtype_in(node.region)
        if node in self.flow.narrowed:
            return self._matmul(node, dtype)
        if node.bodies and not self.flow.narrowed.isdisjoint(node.descendants()):
            return self._nested(node, rules, dtype)
        if rules is Rules.EVERYTHING:
            return self._operation_at_o3(node, dtype)
        if rules is Rules.NOTHING:
            self.may_not_fit.update(node.outputs)
            return _running_in(FLOAT32, node)
        return self._operation(node, dtype)

    def _matmul(self, node: Node, dtype: Any) -> Decision:
        choice = choose(node, self.flow, self.settings)
        is_wide = choice.recipe.results[-1] == FLOAT32 or choice.recipe.formats[-1].is_scaled
        if is_wide:
            self.may_not_fit.update(node.outputs)
        results = _retyped(node.outputs, FLOAT32 if is_wide else dtype)
        # Between convolutions with float32 activations, XLA recomputes better by itself. It cannot across a loop.
        is_plain_convolution = node.name == "conv_general_dilated" and not is_wide
        spoils = is_plain_convolution and self._rules(node) is Rules.MATMULS and node not in self.in_loops
        operands = self._as_held(node.inputs)
        return Decision(Lowering.MATMUL, operands, results, results, choice=choice, spoils_checkpoint=spoils)

    def _operation(self, node: Node, dtype: Any) -> Decision:
        if node.name in _KEEP_TYPE and node.inputs[0] in self.narrow:
            return _running_in(self.narrow[node.inputs[0]], node)
        if gather := self._narrow_gather(node):
            return gather
        is_scaled = self.settings.scales_float16_in(node.region)
        if self.settings.recompute and self.flow.attention_softmax(node):
            decision = _running_in(FLOAT32, node, Lowering.SOFTMAX)
            if is_scaled:
                return decision._replace(format=formats.SCALED_FLOAT16._replace(is_probabilities=True))
            return decision._replace(held=(dtype,), format=Format(dtype))
        if node.name in primitives.POOLS and not is_scaled and self._is_rounded_anyway(node):
            return _running_in(dtype, node)
        if not is_scaled and self.flow.adds_bias(node):
            return _running_in(FLOAT32, node)._replace(gradient=dtype)
        return _running_in(FLOAT32, node)

    def _narrow_gather(self, node: Node) -> Decision | None:
        if node.name not in primitives.GATHERS or not node.inputs[0].is_float32 or self.flow.rule.is_linear:
            return None
        # A constraint on an activation most often moves nothing, and a narrow copy would stop it from fusing.
        if node.name in _KEEP_TYPE and node.inputs[0] in self.flow.from_matmul:
            return None
        copies = self.flow.copies_of(node.outputs[0])
        forms = {
            form
            for user in self.flow.sole_matmul_users(node.outputs[0])
            for operand, form in zip(
                user.inputs[:2], choose(user, self.flow, self.settings).recipe.formats, strict=False
            )
            if operand in copies
        }
        if len(forms) != 1:
            return None
        gathers = (x for copy in copies for x in copy.producers if x.name in primitives.GATHERS)
        axes = {axis for gather in gathers for axis in paths.as_tuple(gather.equation.params.get("axis_name"))}
        form = forms.pop()._replace(shared_over=tuple(sorted(axes, key=str)))
        return _running_in(FLOAT32, node, Lowering.NARROW_GATHER)._replace(format=form)

    def _is_rounded_anyway(self, node: Node) -> bool:
        (result,) = node.outputs
        is_stored = self._rules(node) >= Rules.ACTIVATIONS and result in self.flow.stored
        return is_stored or self.flow.only_feeds_matmuls(result)

    def _operation_at_o3(self, node: Node, dtype: Any) -> Decision:
        operands = [tensor for tensor in node.inputs if tensor.is_float32]
        any_narrow = any(tensor in self.narrow for tensor in operands)
        any_unfit = any(tensor in self.may_not_fit for tensor in operands)
        unfit_result = node.name not in primitives.BOUNDED
        if node.name == "convert_element_type":
            narrow = any_narrow and node.outputs[0].is_float32
            unfit_result = any_unfit or jnp.issubdtype(node.inputs[0].dtype, jnp.integer)
        elif node.name in primitives.MOVES or node.name == "gather":
            narrow, unfit_result = any_narrow and node.name != "gather", any_unfit
            unfit_result |= any(not _fits(tensor, dtype) for tensor in operands)
        elif node.name not in _NARROWED_AT_O3:
            narrow = False
        elif node.region.norm and len(node.outputs[0].shape) <= 1:
            narrow = unfit_result = False  # a per-channel statistic, which may be stored
        else:
            narrow = bool(operands) and (any_narrow or not any_unfit)
            unfit_result &= not narrow
        if primitives.is_jax_activation(node.equation) and not any_unfit:
            return _running_in(FLOAT32, node)._replace(held=_retyped(node.outputs, dtype))
        if unfit_result:
            self.may_not_fit.update(node.outputs)
        if not narrow:
            return self._narrow_gather(node) or _running_in(FLOAT32, node)
        unfit = (i for i, x in enumerate(node.inputs) if x in self.may_not_fit or not _fits(x, dtype))
        return _running_in(dtype, node)._replace(saturated=tuple(unfit) if self.level.saturates else ())

    def _nested(self, node: Node, rules: Rules, dtype: Any) -> Decision:
        if node.shares_tensors:
            self.visit(node.bodies[0])
            results = self._as_held(node.outputs)
            return Decision(Lowering.ENTERED, self._as_held(node.inputs), results, results)
        return self._nested_by_links(node, rules, dtype)

    def _nested_by_links(self, node: Node, rules: Rules, dtype: Any) -> Decision:
        operands, results = list(_traced(node.inputs)), list(_traced(node.outputs))
        if node.name in ("cond", "shard_map"):
            operands = list(self._as_held(node.inputs))
        elif node.name == "scan":
            # Constants stay float32, so that their gradients add up in float32 over the steps.
            positions = jaxprs.loop_operands(node.equation)
            operands[positions.scanned.start :] = self._as_held(node.inputs[positions.scanned.start :])
            for index, position in enumerate(positions.carried):
                if rules >= Rules.ACTIVATIONS and node.bodies[0].inputs[position] in self.flow.stack_carries:
                    operands[position] = results[index] = dtype
        for body in node.bodies:
            if node.entries:
                given = (operands[i] for i in jaxprs.operand_positions(node.equation, body.program))
                self._hold(body.inputs, dict(zip(body.inputs, given, strict=True)))
            self.visit(body)
        return Decision(Lowering.ENTERED, tuple(operands), tuple(results), tuple(results))


def _fits(tensor: Tensor, dtype: Any) -> bool:
    """False for a constant that would overflow or flush."""
    limits = jnp.finfo(dtype)
    return not tensor.scalar or float(limits.tiny) <= abs(tensor.scalar) <= float(limits.max) / 2
