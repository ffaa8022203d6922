"""The one engine behind every level: it traces a function, decides how each part runs, and runs it so."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from lossscale._jax import widening
from lossscale._util.trees import PyTree, Remainder, trace
from lossscale.casting import _notices, marks
from lossscale.casting._decide import reader
from lossscale.casting._decide.decide import Study, decide
from lossscale.casting._decide.flow import Sequel
from lossscale.casting._decide.graph import Node
from lossscale.casting._emit.plan import Plan
from lossscale.casting._trace import scopes
from lossscale.casting._trace.regions import Region
from lossscale.casting._trace.tracker import ModuleTracker
from lossscale.casting.selectors import Seen
from lossscale.casting.settings import Settings


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Autocast at one place in a program.

    Attributes:
        locate: Every equation keeps its own module and line of the user's code, at some cost in tracing time.
        quiet: It gives no warnings.
        tracker: Opens a scope around each module call, where modules matter.
        leaf_paths: In a derivative rule, where the modules hold each of the rule's operands.
    """

    settings: Settings
    region: Region
    locate: bool
    quiet: bool
    tracker: ModuleTracker | None = dataclasses.field(compare=False)
    leaf_paths: tuple[tuple[str, ...], ...] = ()
    sequel: Sequel = dataclasses.field(default_factory=Sequel)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        tracking = self.tracker.tracking() if self.tracker else contextlib.nullcontext()
        with marks.tracing_at(marks.Place(self.settings, self.region)), tracking:
            yield

    def study(self, program: Any, statistics: Collection[int] = (), operands: Sequence[Any] = ()) -> tuple[Study, Seen]:
        """Decides how a program runs. Its results at the `statistics` positions are state, which is never rounded."""
        given = dict(zip(map(id, operands), self.leaf_paths, strict=False))

        def leaf_paths(array: Any) -> tuple[str, ...]:
            return given.get(id(array)) or (self.tracker.paths_of(array) if self.tracker else ())

        # Without a loss scale, gradients would underflow in whatever the model itself holds in float16.
        if self.settings.narrows and not self.settings.needs_loss_scale:
            program = widening.without_float16(program, scopes.is_decided)
        graph, seen = reader.read(program, self.settings, self.region, leaf_paths, locate=self.locate)
        lists = self.region.lists.with_aliases(seen)
        if not lists.by_alias <= self.region.lists.by_alias:
            region = dataclasses.replace(self.region, lists=lists)
            graph, _ = reader.read(program, self.settings, region, leaf_paths, locate=self.locate)
        state = [graph.body.outputs[position] for position in statistics]
        return decide(graph, self.settings, self.sequel, state), seen

    def run(self, study: Study, remainder: Remainder, *, recompute: bool) -> PyTree:
        """The traced function's result, in its traced types."""
        flow = study.flow

        def caster_of(node: Node) -> Interpreter:
            leaf_paths = tuple(tensor.leaf_paths for tensor in node.inputs)
            sequel = Sequel(
                has_matmul=not flow.to_any_matmul.isdisjoint(node.outputs),
                has_choice=not flow.to_choice.isdisjoint(node.outputs),
                is_transposed=self.sequel.is_transposed or node.name == "custom_jvp_call",
            )
            return dataclasses.replace(self, region=node.region, leaf_paths=leaf_paths, sequel=sequel)

        body = flow.graph.body
        plan = Plan(study, body, caster_of, recompute=recompute, locate=self.locate)
        results = plan.build([], [tensor.dtype for tensor in body.outputs]).run()
        # The graph has cycles, which would keep an eager call's arguments alive until a garbage collection.
        for tensor, value in plan.values.items():
            tensor.constant = value.array = None
        body.program = plan.program = None
        return remainder.fill(results)

    def call(self, fn: Callable[[], PyTree], operands: Sequence[Any] = ()) -> PyTree:
        """Traces and runs a derivative or batching rule."""
        with self.tracing():
            program, remainder = trace(fn)
        study, _ = self.study(program, operands=operands)
        if not self.quiet:
            _notices.warn_of_what_stays_wide(study, self.settings)
        return self.run(study, remainder, recompute=False)
