"""Turning the decisions for one body into steps, and running them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from lossscale._jax import jaxprs, primitives
from lossscale._quantize import formats
from lossscale._quantize.formats import Format, pinned
from lossscale._util.types import FLOAT32
from lossscale.casting._decide.decide import Decision, Lowering
from lossscale.casting._decide.flow import Flow
from lossscale.casting._decide.graph import Body, Node, Tensor
from lossscale.casting._decide.softmax import softmax_of
from lossscale.casting._emit import nested
from lossscale.casting._emit.builder import Builder, parts_of
from lossscale.casting._emit.derivatives import as_result_of, as_softmax_of, with_narrow_gradient
from lossscale.casting._emit.matmul import add_matmul
from lossscale.casting._emit.recompute import run_with_recomputation
from lossscale.casting._emit.steps import Backward, Value, run_in_order, structure

# Up to this many gradients of one value may be added up in half precision, as for a query, a key and a value.
_FEW_USES = 4


@dataclasses.dataclass(frozen=True)
class Decided:
    """A graph's decisions, and what else the plans of all its bodies need.

    Attributes:
        locate: Every operation keeps its own line of the user's code, at some cost in tracing time.
        caster_of: Gives the autocast for a node's derivative rules, which JAX traces late.
    """

    flow: Flow
    decisions: dict[Node, Decision]
    locate: bool
    caster_of: Callable[[Node], nested.Caster]


class Plan:
    """The steps of one body.

    Attributes:
        requests: For each narrow copy that it wants from its caller, the input's position and the format.
        copies: The values that receive those copies. They come before the other inputs.
    """

    def __init__(
        self,
        decided: Decided,
        body: Body,
        input_dtypes: Sequence[Any],
        output_dtypes: Sequence[Any],
        *,
        recompute: bool,
        offered: Sequence[int] = (),
    ) -> None:
        """The caller can give narrow copies of the inputs at the `offered` positions."""
        self.decided, self.program, self.recompute = decided, body.program, recompute
        self.builder = Builder(source_info_util.new_source_info(), decided.locate)
        self.requests: dict[tuple[int, Format], Sequence[Value]] = {}
        self.copies: list[Value] = []
        self.inputs = [self._new_value(x, dtype) for x, dtype in zip(body.inputs, input_dtypes, strict=True)]
        for position in offered:
            self.inputs[position].narrow_copy = functools.partial(self._request_copy, position)
        self.values = dict(zip(body.inputs, self.inputs, strict=True))
        for node in body.nodes:
            self._add_node(node, decided.decisions[node])
        self.builder.source, self.builder.left_to_xla = source_info_util.new_source_info(), False
        self.outputs = self._cast_all(body.outputs, output_dtypes)

    def run(self, *arrays: Any) -> list[Any]:
        for value, array in zip([*self.copies, *self.inputs], arrays, strict=True):
            value.array = array
        if self.recompute:
            run_with_recomputation(self.builder.steps, self.outputs, share=not self.decided.locate)
        else:
            run_in_order(self.builder.steps)
        results = [jnp.asarray(value.array) if value.is_constant else value.array for value in self.outputs]
        # Values refer to each other in circles, which would keep their arrays alive until a garbage collection.
        for value in [*self.copies, *self.inputs, *(x for step in self.builder.steps for x in step.outputs)]:
            value.array = None
        return results

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for plans of one program that do the same."""
        steps = self.builder.steps
        scopes = tuple(step.source.name_stack.stack for step in steps)
        layer_ends = tuple(value.ends_layer for step in steps for value in step.outputs)
        inputs = [*self.copies, *self.inputs]
        return structure(steps, inputs, self.outputs), scopes, layer_ends, self.recompute, self.decided.locate

    def _request_copy(self, position: int, form: Format) -> Sequence[Value]:
        return self.requests.setdefault((position, form), parts_of(form))

    def _new_value(self, tensor: Tensor, dtype: Any) -> Value:
        return Value(tensor.dtype, dtype, has_many_uses=len(tensor.users) > _FEW_USES)

    def _value_of(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            is_scalar = not tensor.shape and tensor.dtype is not None and not isinstance(tensor.constant, jax.Array)
            self.values[tensor] = Value(tensor.dtype, tensor.dtype, is_scalar, tensor.constant)
        return self.values[tensor]

    def _cast_all(self, tensors: Sequence[Tensor], dtypes: Sequence[Any], saturated: Sequence[int] = ()) -> list[Value]:
        pairs = enumerate(zip(tensors, dtypes, strict=True))
        return [self.builder.cast(self._value_of(x), dtype, saturate=i in saturated) for i, (x, dtype) in pairs]

    def _add_node(self, node: Node, decision: Decision) -> None:
        builder, flow = self.builder, self.decided.flow
        builder.source = node.source
        builder.left_to_xla = decision.left_to_xla
        results: Sequence[Value]
        if decision.lowering is Lowering.MATMUL:
            assert decision.choice is not None
            result = add_matmul(builder, node, decision.choice.recipe, list(map(self._value_of, node.inputs)), flow)
            builder.steps[-1].spoils_checkpoint = decision.spoils_checkpoint
            results = [builder.cast(result, decision.results[0])]
        elif decision.lowering is Lowering.ENTERED:
            results = self._add_nested(node, decision)
        elif decision.lowering is Lowering.SOFTMAX:
            results = [self._add_softmax(node, decision)]
        elif decision.lowering is Lowering.NARROW_GATHER:
            results = [self._add_narrow_gather(node, decision)]
        else:
            results = self._add_operation(node, decision)
        for tensor, result, dtype in zip(node.outputs, results, decision.held, strict=True):
            value = result
            if result.dtype != dtype:
                value = builder.apply(pinned, (), [builder.cast(result, dtype)], dtype, Backward.SAVED)
            elif decision.gradient is not None:
                value = builder.apply(with_narrow_gradient, (decision.gradient,), [result], dtype, Backward.LINEAR)
            value.has_many_uses = len(tensor.users) > _FEW_USES
            # What passes between layers is saved, which a float32 result of a matmul need not be.
            value.ends_layer = tensor in flow.layer_ends and (value.is_narrowed or not node.is_matmul)
            self.values.setdefault(tensor, value)  # a call may return one of its operands

    def _add_operation(self, node: Node, decision: Decision) -> Sequence[Value]:
        operands = self._cast_all(node.inputs, decision.operands, decision.saturated)
        results = self._bind(node, operands, decision.results)
        if node.name in primitives.COPIES and operands[0].narrow_copy:
            repeat = functools.cache(functools.partial(self._repeat_on_copy, node, operands))
            for index, result in enumerate(results):
                result.narrow_copy = lambda form, index=index: repeat(form)[index]
        return results

    def _add_narrow_gather(self, node: Node, decision: Decision) -> Value:
        """Only matmuls use the result, and they take its narrow copy. The float32 value only carries the gradient."""
        operands = self._cast_all(node.inputs, decision.operands)
        (copy,) = self._repeat_on_copy(node, operands, decision.format)
        operation, key = (
            as_result_of(node.equation, formats.widen),
            ("gathered", primitives.operation_key(node.equation)),
        )
        (result,) = self.builder.add(operation, key, [*operands, *copy], [Value(FLOAT32, FLOAT32)], Backward.LINEAR)
        result.narrow_copy = lambda _: copy
        return result

    def _repeat_on_copy(self, node: Node, operands: Sequence[Value], form: Any) -> list[tuple[Value, ...]]:
        copy, *scalars = self.builder.copy_of(operands[0], form)
        results = self._bind(node, [copy, *operands[1:]], [copy.dtype] * len(node.outputs))
        return [(result, *scalars) for result in results]

    def _bind(self, node: Node, operands: Sequence[Value], dtypes: Sequence[Any]) -> Sequence[Value]:
        equation, backward = node.equation, _backward_of(node)
        changed = {"new_dtype": dtypes[0]} if node.name == "convert_element_type" and dtypes[0] is not None else {}
        key = (
            id(equation) if backward is Backward.OWN_RULES else primitives.operation_key(equation),
            *changed.values(),
        )
        results = [Value(tensor.dtype, dtype) for tensor, dtype in zip(node.outputs, dtypes, strict=True)]
        return self.builder.add(functools.partial(_bind, equation, changed), key, operands, results, backward)

    def _add_softmax(self, node: Node, decision: Decision) -> Value:
        builder, softmax, form = self.builder, softmax_of(node), decision.format
        assert softmax is not None and form is not None
        (wide,) = self._add_operation(node, decision)
        (logits,) = self._cast_all([softmax.logits], [FLOAT32])
        for permutation in softmax.transposes:
            logits = builder.apply(_transposed, (permutation,), [logits], FLOAT32, Backward.LINEAR)
        if not form.is_scaled:
            narrow = builder.cast(wide, form.dtype, Backward.SAVED_EXCEPT_ON_TPU)
            if builder.left_to_xla:
                narrow = builder.apply(pinned, (), [narrow], form.dtype, Backward.SAVED)
            return builder.apply(as_softmax_of, (softmax.axes,), [narrow, logits], form.dtype, Backward.LINEAR)
        parts = builder.narrow_parts(wide, form, Backward.SAVED)
        rounded = builder.apply(formats.widen, (), parts, FLOAT32, Backward.LINEAR)
        result = builder.apply(as_softmax_of, (softmax.axes,), [rounded, logits], FLOAT32, Backward.IDENTITY)
        result.narrow_copy = lambda wanted: (
            parts if wanted == form else builder.narrow_parts(rounded, wanted, Backward.SAVED)
        )
        return result

    def _add_nested(self, node: Node, decision: Decision) -> Sequence[Value]:
        operands = self._cast_all(node.inputs, decision.operands)
        offered = self._operands_with_copies(node, operands)
        plans = [self._plan_of_body(node, body, decision, offered) for body in node.bodies]
        # A while loop's second body is its condition, which takes no copies. All branches take the same ones.
        takers = plans[:1] if node.name == "while" else plans
        wanted = list(dict.fromkeys(request for plan in takers for request in plan.requests))
        for plan in takers:
            plan.copies = [x for index, form in wanted for x in plan.requests.get((index, form), parts_of(form))]
        copies: list[Value] = []
        copied: list[int | None] = []
        for index, form in wanted:
            position = jaxprs.operand_positions(node.equation, node.bodies[0].program)[index]
            # Outside a shard_map, one scale serves all its shards already.
            inner_axes = node.equation.params.get("newly_manual_axes", ())
            shared_over = tuple(axis for axis in form.shared_over if axis not in inner_axes)
            parts = self.builder.copy_of(operands[position], form._replace(shared_over=shared_over))
            copies += parts
            copied += [position, *[None] * (len(parts) - 1)]
        caster = self.decided.caster_of(node) if node.name in nested.HAVE_RULES else None
        operation = functools.partial(nested.rebuild, nested.Call(node.equation, plans, copied, caster))
        results = [Value(tensor.dtype, dtype) for tensor, dtype in zip(node.outputs, decision.results, strict=True)]
        key = (id(node.equation), *(plan.key for plan in plans), *copied, caster)
        return self.builder.add(operation, key, [*copies, *operands], results, Backward.OWN_RULES)

    def _plan_of_body(self, node: Node, body: Body, decision: Decision, offered: set[int]) -> "Plan":
        inputs: Sequence[Any] = [tensor.dtype for tensor in body.inputs]
        outputs: Sequence[Any] = [tensor.dtype for tensor in body.outputs]
        with_copies = []
        is_condition = node.name == "while" and body is node.bodies[1]
        if node.name in primitives.PASS_OPERANDS and not is_condition:
            positions = jaxprs.operand_positions(node.equation, body.program)
            inputs, outputs = [decision.operands[position] for position in positions], decision.results
            with_copies = [index for index, position in enumerate(positions) if position in offered]
        recompute = self.recompute and nested.may_recompute_inside(node.equation)
        return Plan(self.decided, body, inputs, outputs, recompute=recompute, offered=with_copies)

    def _operands_with_copies(self, node: Node, operands: Sequence[Value]) -> set[int]:
        """The operands that are better narrowed outside the node than inside it."""
        if node.name not in nested.TAKE_COPIES:
            return set()
        chosen = {position for position, value in enumerate(operands) if value.narrow_copy}
        if node.name == "shard_map":
            chosen.update(i for i in range(len(operands)) if _may_be_gathered(node, i, self.decided.flow))
        elif node.name in primitives.LOOPS:
            in_body = jaxprs.loop_operands(node.equation)
            positions = jaxprs.operand_positions(node.equation, node.bodies[0].program)
            chosen.update(positions[index] for index in in_body.constant)
            chosen.difference_update(positions[index] for index in in_body.carried)
        return {i for i in chosen if node.inputs[i].is_float32 and node.inputs[i].shape and not operands[i].is_narrowed}


def _bind(equation: Any, changed_params: dict[str, Any], *inputs: Any) -> list[Any]:
    return jaxprs.bind(equation, inputs, **changed_params)


def _may_be_gathered(shard_map: Node, position: int, flow: Flow) -> bool:
    """Whether an operand is a weight that shards share, and so may be brought together on its way in."""
    params, tensor = shard_map.equation.params, shard_map.inputs[position]
    split_over = set(jax.tree.leaves(tuple(params["in_specs"][position])))
    if flow.is_computed(tensor) or split_over >= set(params["newly_manual_axes"]):
        return False
    copies = flow.copies_of(tensor)
    return not split_over or any(user.is_matmul and user.inputs[1] is copy for copy in copies for user in copy.users)


def _transposed(permutation: Sequence[int], array: Any) -> Any:
    return jnp.transpose(array, permutation)


def _backward_of(node: Node) -> Backward:
    if node.equation.effects or node.region.decided:
        return Backward.OWN_RULES
    if node.name in primitives.LINEAR - primitives.REDUCTIONS:
        return Backward.LINEAR
    if node.name in primitives.REDUCTIONS or node.is_matmul:
        return Backward.SAVED
    if node.name in primitives.CHEAP or primitives.is_jax_activation(node.equation):
        return Backward.RECOMPUTED
    # Random numbers and indices have no derivative, so saving them is all that a checkpoint has to do.
    takes_floats = any(tensor.shape and tensor.is_floating for tensor in node.inputs)
    has_derivative = takes_floats and any(tensor.is_floating for tensor in node.outputs)
    return Backward.OWN_RULES if has_derivative or node.uses_any(primitives.CUSTOM_CALLS) else Backward.SAVED
