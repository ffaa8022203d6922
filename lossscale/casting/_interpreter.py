"""The one engine behind every level: it traces a function, decides how each part runs, and runs it so."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from lossscale._util.trees import PyTree, Remainder, trace
from lossscale.casting import _notices, marks
from lossscale.casting._decide import reader
from lossscale.casting._decide.decide import Decision, decide
from lossscale.casting._decide.flow import Flow, RuleContext
from lossscale.casting._decide.graph import Node
from lossscale.casting._decide.verdicts import Verdicts, judge
from lossscale.casting._emit.plan import Decided, Plan
from lossscale.casting._trace.regions import Region
from lossscale.casting._trace.tracker import ModuleTracker
from lossscale.casting.selectors import Seen
from lossscale.casting.settings import Settings


class Study(NamedTuple):
    """All that is known of a traced program before anything is built."""

    flow: Flow
    verdicts: Verdicts
    decisions: dict[Node, Decision]
    seen: Seen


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
    rule: RuleContext = dataclasses.field(default_factory=RuleContext)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        tracking = self.tracker.tracking() if self.tracker else contextlib.nullcontext()
        with marks.tracing_at(marks.Place(self.settings, self.region)), tracking:
            yield

    def study(self, program: Any, statistics: Collection[int] = (), operands: Sequence[Any] = ()) -> Study:
        """Decides how a program runs. Its results at the `statistics` positions are state, which is never rounded."""
        given = dict(zip(map(id, operands), self.leaf_paths, strict=False))

        def leaf_paths(array: Any) -> tuple[str, ...]:
            return given.get(id(array)) or (self.tracker.paths_of(array) if self.tracker else ())

        graph, seen = reader.read(program, self.region, leaf_paths, locate=self.locate)
        lists = self.region.lists.with_aliases(seen)
        if not lists.by_alias <= self.region.lists.by_alias:
            region = dataclasses.replace(self.region, lists=lists)
            graph, _ = reader.read(program, region, leaf_paths, locate=self.locate)
        verdicts = judge(graph, self.settings)
        flow = Flow(graph, verdicts, self.rule)
        decisions = decide(flow, self.settings, [graph.body.outputs[position] for position in statistics])
        return Study(flow, verdicts, decisions, seen)

    def run(self, study: Study, remainder: Remainder, *, recompute: bool) -> PyTree:
        """The traced function's result, in its traced types."""

        def caster_of(node: Node) -> Interpreter:
            leaf_paths = tuple(tensor.leaf_paths for tensor in node.inputs)
            continues = not study.flow.to_any_matmul.isdisjoint(node.outputs)
            rule = RuleContext(continues, self.rule.is_linear or node.name == "custom_jvp_call")
            return dataclasses.replace(self, region=node.region, leaf_paths=leaf_paths, rule=rule)

        body = study.flow.graph.body
        decided = Decided(study.flow, study.decisions, self.locate, caster_of)
        plan = Plan(decided, body, [], [tensor.dtype for tensor in body.outputs], recompute=recompute)
        results = plan.run()
        # The graph has cycles, which would keep an eager call's arguments alive until a garbage collection.
        for tensor, value in plan.values.items():
            tensor.constant = value.array = None
        body.program = plan.program = None
        return remainder.fill(results)

    def call(self, fn: Callable[[], PyTree], operands: Sequence[Any] = ()) -> PyTree:
        """Traces and runs a derivative or batching rule."""
        with self.tracing():
            program, remainder = trace(fn)
        study = self.study(program, operands=operands)
        if not self.quiet:
            _notices.warn_of_what_stays_wide(study.flow.graph, study.verdicts, self.settings)
        return self.run(study, remainder, recompute=False)
