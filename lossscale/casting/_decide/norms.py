"""Recognising a normalisation by what it computes: a tensor divided by the root of a sum of its own squares."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lossscale.casting._decide.graph import (
    LINK,
    WHOLE_COPIES,
    Graph,
    Node,
    Tensor,
    is_smaller,
    is_zero,
    origins,
    upstream,
)
from lossscale.casting._trace.regions import Module

_COPIES = WHOLE_COPIES - {LINK}
_KEEP_DEGREE = _COPIES | {"abs", "reduce_sum", "psum", "psum_invariant"}
_ADD_ALIKE = frozenset({"add", "sub", "max", "select_n"})
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}


class Norm(NamedTuple):
    """One normalisation.

    Attributes:
        result: The normalised tensor, after its gain if it has one.
        centres: It takes a mean away, which magnifies the rounding error of a tensor with a large mean.
        floor: The size below which its epsilon outweighs its input, or None if that is not known while tracing.
        is_over_last_axis: Each row has statistics of its own.
    """

    input: Tensor
    result: Tensor
    nodes: frozenset[Node]
    centres: bool
    floor: float | None
    is_over_last_axis: bool


def find_norms(graph: Graph) -> list[Norm]:
    positions = {node: position for position, node in enumerate(graph.order)}
    found: dict[Tensor, Norm | None] = {}
    for node in graph.order:
        for candidate in _squared_in(node) if node.name == "reduce_sum" else ():
            if candidate not in found:
                found[candidate] = _norm_of(candidate, graph.order, positions)
            if found[candidate]:
                break
    return [norm for norm in found.values() if norm]


def norm_layers(graph: Graph, norms: Sequence[Norm]) -> set[Module]:
    """The modules that normalise, by their own statistics or by stored ones, and that contain no matmul."""
    nodes = list(graph.body.all_nodes())
    roots = (node for node in nodes if node.name == "rsqrt" and node.outputs[0].shape)
    normalising = [*roots, *(node for norm in norms for node in norm.nodes)]
    with_matmul = {module for node in nodes if node.is_matmul for module in node.region.callers}
    return {node.region.callers[-1] for node in normalising if node.region.callers} - with_matmul


def _squared_in(total: Node) -> Iterator[Tensor]:
    """The tensor whose squares a sum adds up, first as it was before its mean was taken away."""
    for square in origins(total.inputs[0], _COPIES)[0].producers:
        if _power(square) == 2 or (square.name == "mul" and square.inputs[0] is square.inputs[1]):
            (base,) = origins(square.inputs[0], (_COPIES | {"abs"}) - {"broadcast_in_dim"})
            if centring := base.producer("sub"):
                yield from origins(centring.inputs[0], _COPIES - {"broadcast_in_dim"})
            yield base


def _power(node: Node) -> float | None:
    if node.name == "integer_pow":
        return node.params["y"]
    return node.inputs[1].scalar if node.name == "pow" else _POWERS.get(node.name)


def _norm_of(tensor: Tensor, order: Sequence[Node], positions: dict[Node, int]) -> Norm | None:
    """Follows each value's degree in `tensor`. A norm's result is the first full-size one whose degree is zero."""
    degrees: dict[Tensor, float] = {tensor: 1}
    waiting = sorted({positions[user] for user in tensor.users})
    while waiting:
        node = order[heapq.heappop(waiting)]
        degree = None if not node.outputs or node.outputs[0] in degrees else _degree(node, degrees, tensor)
        if degree is None:
            continue
        degrees[node.outputs[0]] = degree
        if degree == 0 and not is_smaller(node.outputs[0], tensor):
            return _described(tensor, node.outputs[0], degrees)
        for user in node.outputs[0].users:
            heapq.heappush(waiting, positions[user])
    return None


def _degree(node: Node, degrees: dict[Tensor, float], tensor: Tensor) -> float | None:
    # Flax's RMSNorm subtracts a mean of zeros.
    operands = [x for x in node.inputs if x.is_floating and not (node.name in _ADD_ALIKE and is_zero(x))]
    known = {degrees[x] for x in operands if x in degrees}
    if not known or not all(x in degrees or is_smaller(x, tensor) for x in operands):
        return None
    if node.name in _KEEP_DEGREE:
        return known.pop()
    if power := _power(node):
        return power * degrees.get(operands[0], 0)
    if node.name in ("mul", "div"):
        first, second = (degrees.get(x, 0) for x in operands)
        return first + second if node.name == "mul" else first - second
    # An epsilon may be added to a statistic, but nothing to the tensor itself.
    adds_to_tensor = not is_smaller(node.outputs[0], tensor) and not all(x in degrees for x in operands)
    return known.pop() if node.name in _ADD_ALIKE and len(known) == 1 and not adds_to_tensor else None


def _described(tensor: Tensor, result: Tensor, degrees: dict[Tensor, float]) -> Norm | None:
    inner = upstream([result], lambda node: node.outputs[0] in degrees and node.outputs[0] is not tensor)
    nodes = {node for x in inner if x in degrees and x is not tensor for node in x.producers}
    sums = [node for node in nodes if node.name == "reduce_sum"]
    if not any(degrees[node.outputs[0]] == 2 for node in sums):
        return None
    if len(result.users) == 1 and (gain := result.users[0]).name == "mul":
        factors = [x for x in gain.inputs if x is not result]
        if factors and factors[0].shape and is_smaller(factors[0], result):
            nodes, result = nodes | {gain}, gain.outputs[0]
    last_axis = (tensor.shape, (len(tensor.shape) - 1,))
    return Norm(
        tensor,
        result,
        frozenset(nodes),
        centres=any(degrees[node.outputs[0]] == 1 for node in sums),
        floor=_floor(nodes, degrees),
        is_over_last_axis=all((node.inputs[0].shape, tuple(node.params["axes"])) == last_axis for node in sums),
    )


def _floor(nodes: set[Node], degrees: dict[Tensor, float]) -> float | None:
    floors = [0.0]
    for node in nodes:
        epsilons = [x for x in node.inputs if x not in degrees] if node.name in ("add", "max") else []
        for epsilon in (source.scalar for x in epsilons for source in origins(x)):
            if epsilon is None:
                return None
            floors.append(abs(epsilon) ** (1 / abs(degrees[node.outputs[0]] or 1)))
    return max(floors)
