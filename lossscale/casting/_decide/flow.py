"""What each tensor of a graph is for, as far as the flow of data shows it."""

import collections
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from lossscale._jax import jaxprs, primitives
from lossscale.casting._decide.graph import LINK, Graph, Node, Tensor, downstream, reach, upstream
from lossscale.casting._decide.softmax import Softmax, is_exponential, softmax_of
from lossscale.casting._decide.verdicts import Reason, Verdicts

_COPIES = primitives.COPIES | {LINK, "convert_element_type"}
_WHOLE_COPIES = _COPIES - {"slice", "dynamic_slice", "split", "unstack"}
_SUMS = frozenset({"add", "add_any"})
_SCALINGS = frozenset({"mul", "div", "select_n"})
# An operand's rounding error passes through these undiminished.
_KEEPS_ERROR = _COPIES | _SUMS | _SCALINGS | {"sub", "neg", "concatenate"}

# A weight that more matmuls use is that of an unrolled recurrence.
_MOST_USES_OF_A_LAYER = 2
# A sum that takes less of its update than this integrates or averages, and would stall in half precision.
_SMALLEST_RESIDUAL_FACTOR = 1 / 16


class RuleContext(NamedTuple):
    """What is known of a graph that is a derivative rule.

    Attributes:
        continues: Its results go on to a matmul.
        is_linear: JAX may transpose it.
    """

    continues: bool = False
    is_linear: bool = False


class Flow:
    """The roles of a graph's tensors. Each is worked out when it is first asked for."""

    def __init__(self, graph: Graph, verdicts: Verdicts, rule: RuleContext) -> None:
        self.graph, self.rule = graph, rule
        self.narrowed = {node for node, reason in verdicts.items() if reason is Reason.NARROWED}
        self.results = set(graph.body.outputs)

    @functools.cached_property
    def from_matmul(self) -> set[Tensor]:
        def results(tensor: Tensor) -> Iterator[Tensor]:
            return (x for user in tensor.users for x in user.outputs if x.is_floating)

        return reach((node.outputs[0] for node in self.narrowed), results)

    @functools.cached_property
    def to_matmul(self) -> set[Tensor]:
        return self._feeding(self.narrowed)

    @functools.cached_property
    def to_any_matmul(self) -> set[Tensor]:
        """As `to_matmul`, for matmuls that stay float32 too."""
        matmuls = (node for node in self.graph.order if node.is_matmul)
        return self._feeding(node for node in matmuls if not primitives.is_vector_product(node.equation))

    def _feeding(self, matmuls: Iterable[Node]) -> set[Tensor]:
        def operands(tensor: Tensor) -> Iterator[Tensor]:
            return (x for producer in tensor.producers for x in producer.inputs if x.is_floating)

        start = [tensor for node in matmuls for tensor in node.inputs[:2]]
        return reach([*start, *(self.results if self.rule.continues else ())], operands)

    def is_activation(self, tensor: Tensor) -> bool:
        """Whether it comes from a narrowed matmul and goes on to another."""
        return tensor.is_float32 and bool(tensor.shape) and tensor in self.from_matmul and tensor in self.to_matmul

    def copies_of(self, tensor: Tensor, through: Collection[str] = _COPIES) -> set[Tensor]:
        return downstream([tensor], lambda node: node.name in through)

    def sole_matmul_users(self, tensor: Tensor, through: Collection[str] = _COPIES) -> list[Node]:
        """The narrowed matmuls that use it, or none if anything else does."""
        copies = self.copies_of(tensor, through)
        users = [user for copy in copies for user in copy.users if user.name not in through]
        return users if self.results.isdisjoint(copies) and self.narrowed.issuperset(users) else []

    def only_feeds_matmuls(self, tensor: Tensor, through: Collection[str] = _COPIES) -> bool:
        """Whether every use rounds it anyway."""
        return bool(self.sole_matmul_users(tensor, through))

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether it is more than a copy of a weight or of data."""
        return any(source.producers for source in _origins(tensor, _COPIES))

    def adds_bias(self, node: Node) -> bool:
        """Whether it adds something smaller to an activation, so that two passes read its result's gradient."""
        if node.name != "add" or not self.is_activation(result := node.outputs[0]):
            return False
        is_bias = (x.shape and x.shape != result.shape for x in node.inputs)
        # After a change of units, the gradient may be far smaller or larger than the matmuls' own.
        products = (x for term in node.inputs for x in term.producers if x.name in ("mul", "div"))
        if any(not factor.shape for product in products for factor in product.inputs):
            return False
        return any(is_bias) and result not in self._sensitive and result not in self._protected

    # Attention

    def is_logits(self, tensor: Tensor) -> bool:
        """Whether it goes through a softmax, or another exponential, on its way to the next matmul."""
        shifted = downstream([tensor], lambda node: _keeps_size(node, tensor) and node.name in _KEEPS_ERROR | {"tanh"})
        users = (user for copy in shifted for user in copy.users)
        return any(is_exponential(user) and user.outputs[0] in self.to_matmul for user in users)

    def is_probabilities(self, tensor: Tensor) -> bool:
        """Whether it is a softmax's result, perhaps after dropout."""
        sources = upstream([tensor], lambda node: node.name in _COPIES | _SCALINGS and not softmax_of(node))
        return any(softmax_of(producer) for source in sources for producer in source.producers)

    def is_softmax(self, tensor: Tensor) -> bool:
        """Whether it holds all of a softmax's result and nothing else."""
        sources = _origins(tensor, _WHOLE_COPIES - {LINK})
        return all(any(map(softmax_of, source.producers)) for source in sources)

    def attention_softmax(self, node: Node) -> Softmax | None:
        """The softmax that ends in `node`, if only matmuls use its result."""
        softmax = softmax_of(node)
        is_attention = softmax and self.only_feeds_matmuls(node.outputs[0], _COPIES | _SCALINGS)
        return softmax if is_attention and node.outputs[0].is_float32 else None

    def around_softmax(self, node: Node) -> set[Node]:
        """The nodes from the matmul before a softmax to the matmul after it."""
        before = upstream(node.outputs, lambda x: not x.is_matmul and x.name != LINK) & self.from_matmul
        after = downstream(node.outputs, lambda x: not x.is_matmul and x.name != LINK)
        return {x for tensor in before for x in tensor.producers} | {x for tensor in after for x in tensor.users}

    # Activations that outlive their layer

    @functools.cached_property
    def residuals(self) -> set[Tensor]:
        """The activations and embeddings that go both into a layer and around it, to be added to its result."""
        depth: dict[Tensor, int] = collections.defaultdict(int)
        lookups = (node.outputs[0] for node in self.graph.order if node.name == "gather")
        embedded = downstream(lookups, lambda node: node.name in _KEEPS_ERROR) & self.to_matmul
        found: set[Tensor] = set()
        for node in self.graph.order:
            deepest = max((depth[tensor] for tensor in node.inputs), default=0)
            if node.name in _SUMS and not _is_small_step(node):
                bypassing = (x for x in node.inputs if depth[x] < deepest and x.shape == node.outputs[0].shape)
                found.update(x for x in bypassing if len(x.users) > 1 and (self.is_activation(x) or x in embedded))
            for tensor in node.outputs:
                depth[tensor] = max(depth[tensor], deepest + (node in self._layers))
        return found

    @functools.cached_property
    def layer_ends(self) -> set[Tensor]:
        """The residuals, and the results of matmuls that nothing else bypasses."""
        found = self.residuals & self.from_matmul
        uses_left: dict[Tensor, int] = {}
        for node in self.graph.order:
            for tensor in node.inputs:
                if tensor in uses_left and (left := uses_left.pop(tensor) - 1):
                    uses_left[tensor] = left
            if not uses_left and node in self.narrowed and self.is_activation(node.outputs[0]):
                found.add(node.outputs[0])
            uses_left.update((x, len(x.users)) for x in node.outputs if x.users and x.is_float32 and x.shape)
        return found

    @functools.cached_property
    def stored(self) -> set[Tensor]:
        """The activations that O2 holds in half precision, beside the operands and results of matmuls."""
        sums = downstream((node.outputs[0] for node in self._layers), lambda node: node.name in _COPIES | _SUMS)
        saved = (x for x in self._saved_by_checkpoints() if x in sums or self.only_feeds_matmuls(x))
        normalised = (x for x in sums if len(x.users) > 1 and _is_averaged(x))
        candidates = self.residuals | set(filter(self.is_activation, [*saved, *normalised]))
        return (candidates - self._sensitive - self._protected - self._state).union(self.stack_carries.values())

    @functools.cached_property
    def stack_carries(self) -> dict[Tensor, Tensor]:
        """The activations that a scan carries through a stack of layers: each layer's input, with its result."""
        scans = (node for node in self.graph.body.all_nodes() if node.name == "scan" and node.entries)
        carries = (pair for scan in scans for pair in self._carries_of_stack(scan))
        return {x: after for x, after in carries if x not in self._sensitive and x not in self._protected}

    @functools.cached_property
    def _layers(self) -> set[Node]:
        """The narrowed matmuls that are no steps of an unrolled recurrence."""
        given = {node: [x for x in node.inputs[:2] if x not in self.from_matmul] for node in self.narrowed}
        weights = {node: [origin for x in given[node] for origin in _origins(x, _WHOLE_COPIES)] for node in given}
        uses = collections.Counter(weight for listed in weights.values() for weight in listed)
        fewest_uses = {node: min(map(uses.__getitem__, listed), default=0) for node, listed in weights.items()}
        return {node for node, count in fewest_uses.items() if count <= _MOST_USES_OF_A_LAYER}

    def _saved_by_checkpoints(self) -> Iterator[Tensor]:
        for node in self.graph.body.all_nodes():
            if node.name in ("remat2", "name"):
                yield from node.inputs

    @functools.cached_property
    def _sensitive(self) -> set[Tensor]:
        """Logits, masks, angles and the like, whose absolute error matters."""
        users = [node for node in self.graph.order if node.name in primitives.MAGNIFIES_ERROR or is_exponential(node)]
        return upstream((x for node in users for x in node.inputs), lambda node: node.name in _KEEPS_ERROR)

    @functools.cached_property
    def _protected(self) -> set[Tensor]:
        """The operands of denied or overridden parts, and their results, whose size may be why they were named."""
        nodes = [node for node in self.graph.order if node.name != LINK]
        named = [node for node in nodes if node.region.denied or node.region.override]
        named += [node for node in nodes if node.is_matmul and node.region.lists.allow and not node.region.allowed]
        results = downstream((x for node in named for x in node.outputs), lambda node: node not in self.narrowed)
        return results.union(x for node in named for x in node.inputs)

    @functools.cached_property
    def _state(self) -> set[Tensor]:
        """What updates an input, a Ref or a loop's carry element by element, as a running average does."""
        loops = [node for node in self.graph.body.all_nodes() if node.name in primitives.LOOPS and node.entries]
        carries = [pair for loop in loops for pair in _carries(loop) if pair[0] not in self.stack_carries]
        operands = [x for node in self.graph.order for x in node.inputs]
        ref_uses = [node for node in self.graph.order if any(x.dtype is None for x in node.inputs)]
        old = [
            *(x for x in operands if not x.producers),
            *(x for node in ref_uses for x in node.outputs),
            *(before for before, _ in carries),
        ]
        new = [*self.results, *(x for node in ref_uses for x in node.inputs), *(after for _, after in carries)]
        return _element_by_element(old, forwards=True) & _element_by_element(new, forwards=False)

    def is_updated_input(self, result: Tensor) -> bool:
        return result in self._state

    def _carries_of_stack(self, scan: Node) -> Iterator[tuple[Tensor, Tensor]]:
        """A stack takes each weight from its scanned inputs. Any other loop's carry is state."""
        (body,), operands = scan.bodies, jaxprs.loop_operands(scan.equation)
        nodes = set(body.all_nodes())
        own_links = {link for tensor in (*body.inputs, *scan.outputs) for link in tensor.producers}

        def inside(node: Node) -> bool:
            return node not in own_links

        from_carry = downstream((body.inputs[i] for i in operands.carried), inside)
        scanned = [body.inputs[i] for i in operands.scanned if body.inputs[i] not in self.from_matmul]
        from_scanned = downstream(scanned, lambda node: inside(node) and not node.is_matmul) - from_carry
        from_layers = downstream((node.outputs[0] for node in nodes if node.is_matmul), inside)
        layers = []
        for node in nodes & self.narrowed:
            given = [x for x in node.inputs[:2] if x not in from_carry and x not in from_layers]
            if len(given) == 1 and not from_carry.isdisjoint(node.inputs):
                if given[0] in from_scanned and self._matmul_uses(given[0]) == 1:
                    layers.append(node)
                elif given[0] not in self.from_matmul:  # a recurrent weight, or the data of an inner optimiser
                    return
        into_layers = upstream((x for node in layers for x in node.inputs), inside)
        out_of_layers = downstream((node.outputs[0] for node in layers), inside)
        for before, after in _carries(scan):
            integrates = any(user.name in _SUMS and _is_small_step(user) for user in (*before.users, *after.producers))
            passes_layers = before in into_layers and after in out_of_layers
            if before.is_float32 and before.shape and passes_layers and not integrates:
                yield before, after

    def _matmul_uses(self, tensor: Tensor) -> int:
        copies = {x for origin in _origins(tensor, _WHOLE_COPIES) for x in self.copies_of(origin, _WHOLE_COPIES)}
        return sum(user.is_matmul for copy in copies for user in copy.users)

    # Stored statistics

    def only_serving(self, results: Collection[Tensor]) -> set[Node]:
        """The nodes that serve these results and nothing else, back to a matmul."""
        serving: set[Node] = set()
        other_results = self.results.difference(results)
        for node in reversed(self.graph.order) if results else ():
            users = [user for tensor in node.outputs for user in tensor.users]
            is_needed = bool(users) or any(tensor in results for tensor in node.outputs)
            if is_needed and serving.issuperset(users) and other_results.isdisjoint(node.outputs):
                serving.update(() if node.is_matmul else (node,))
        return serving


def _origins(tensor: Tensor, copies: Collection[str]) -> list[Tensor]:
    """The tensors from which it is made by these primitives alone."""

    def originals(copy: Tensor) -> list[Tensor]:
        return [producer.inputs[0] for producer in copy.producers if producer.name in copies]

    return [source for source in reach([tensor], originals) if not originals(source)]


def _keeps_size(node: Node, tensor: Tensor) -> bool:
    return all(output.aval.size == tensor.aval.size for output in node.outputs if output.dtype is not None)


def _is_averaged(tensor: Tensor) -> bool:
    """Whether a mean or a variance is taken of it, as by a normalisation layer."""
    steps = {"reshape", "square", "integer_pow", "abs"}
    terms = downstream([tensor], lambda node: node.name in steps or (node.name == "mul" and len({*node.inputs}) == 1))
    return any(user.name == "reduce_sum" for term in terms for user in term.users)


def _is_small_step(sum_node: Node) -> bool:
    factors = [x.scalar for term in sum_node.inputs if (product := term.producer("mul")) for x in product.inputs]
    divisors = [quotient.inputs[1].scalar for term in sum_node.inputs if (quotient := term.producer("div"))]
    sizes = [abs(factor) for factor in factors if factor] + [1 / abs(divisor) for divisor in divisors if divisor]
    return any(size < _SMALLEST_RESIDUAL_FACTOR for size in sizes)


def _carries(loop: Node) -> list[tuple[Tensor, Tensor]]:
    """Each carried value before and after a step."""
    body, carried = loop.bodies[0], jaxprs.loop_operands(loop.equation).carried
    return [(body.inputs[position], after) for position, after in zip(carried, body.outputs, strict=False)]


def _element_by_element(start: Sequence[Tensor], *, forwards: bool) -> set[Tensor]:
    def neighbours(tensor: Tensor) -> Iterator[Tensor]:
        for node in tensor.users if forwards else tensor.producers:
            if not node.is_matmul and node.name != "gather":
                others = node.outputs if forwards else node.inputs
                yield from (x for x in others if x.is_float32 and x.aval.size == tensor.aval.size)

    return reach((tensor for tensor in start if tensor.is_float32), neighbours)
