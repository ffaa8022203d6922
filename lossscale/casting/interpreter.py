"""The one engine behind every level: it gives each equation of a jaxpr its types, then runs the result."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core, source_info_util

from lossscale import _jaxprs
from lossscale._trees import PyTree, is_numeric, trace
from lossscale.casting import lines, nested, primitives
from lossscale.casting.decide import Decision, Lowering, decide
from lossscale.casting.levels import Level, Rules
from lossscale.casting.recompute import run_with_recomputation
from lossscale.casting.regions import Region
from lossscale.casting.steps import Step, Value, run_in_order


@dataclasses.dataclass
class Findings:
    """What a run met that the caller may need to warn of."""

    narrowed: bool = False
    precise_matmuls: bool = False
    opaque_calls: bool = False


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Autocast at one place in a program.

    Attributes:
        tracking: Makes a context in which module calls open scopes. Derivative rules are traced late.
        exact_lines: Every equation keeps its own line of the user's code, at some cost in tracing time.
    """

    dtype: np.dtype
    level: Level
    region: Region
    recompute: bool
    tracking: Callable[[], Any]
    findings: Findings
    exact_lines: bool

    def run(self, program: Any, *args: Any, statistics: Collection[int] = ()) -> list[Any]:
        """The results of a jaxpr in their traced types. Those at the `statistics` positions are not rounded."""
        plan = _Plan(self)
        jaxpr, _ = _jaxprs.open_up(program)
        inputs = [plan.given(var.aval, arg) for var, arg in zip(jaxpr.invars, args, strict=True)]
        source = source_info_util.new_source_info()
        outputs = plan.add_program(program, inputs, self.region, source, _only_feeding(jaxpr, statistics))
        results = [plan.cast(value, value.traced_dtype, source) for value in outputs]
        if self.recompute:
            run_with_recomputation(plan.steps, results, share=not self.exact_lines)
        else:
            run_in_order(plan.steps)
        return [jnp.asarray(value.array) if value.is_constant else value.array for value in results]

    def call(self, fn: Callable[[], PyTree]) -> PyTree:
        with self.tracking():
            program, remainder = trace(fn)
        return remainder.fill(self.run(program))


class _Plan:
    """The steps of one jaxpr."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.dtype = interpreter.dtype
        self.findings = interpreter.findings
        self.steps: list[Step] = []

    def given(self, aval: Any, array: Any) -> Value:
        dtype = getattr(aval, "dtype", None)
        is_constant = is_numeric(array) and not isinstance(array, jax.Array) and aval.shape == ()
        magnitude = abs(float(array)) if is_constant and dtype == np.float32 else 0
        limits = jnp.finfo(self.dtype)
        fits = magnitude == 0 or float(limits.tiny) <= magnitude <= float(limits.max) / 2
        return Value(dtype, dtype, fragile=not fits, is_constant=is_constant, array=array)

    def add_program(
        self, program: Any, inputs: Sequence[Value], region: Region, caller: Any, exact: Collection[int] = ()
    ) -> list[Value]:
        jaxpr, consts = _jaxprs.open_up(program)
        values = {var: self.given(var.aval, x) for var, x in zip(jaxpr.constvars, consts, strict=True)}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            return self.given(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

        scopes = here = None
        for index, equation in enumerate(jaxpr.eqns):
            if here is None or equation.source_info.name_stack is not scopes:
                scopes = equation.source_info.name_stack
                here = region.enter(scopes)
            source = equation.source_info.replace(name_stack=caller.name_stack + scopes)
            if self.interpreter.exact_lines and not lines.user_line(source):
                source = source.replace(traceback=caller.traceback)
            denied = index in exact or here.denies_line_of(equation)
            place = dataclasses.replace(here, denied=True) if denied else here
            outputs = self._add_equation(equation, [read(atom) for atom in equation.invars], place, source)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add_equation(self, equation: Any, inputs: list[Value], region: Region, source: Any) -> list[Value]:
        name, level = equation.primitive.name, self.interpreter.level
        decision = decide(level, self.dtype, region, equation, inputs)
        self.findings.narrowed |= region.decided or decision.lowering is Lowering.ALREADY_NARROW
        self.findings.opaque_calls |= (
            primitives.is_opaque_call(equation) and level.rules_in(region) is not Rules.NOTHING
        )
        self.findings.precise_matmuls |= decision.precise
        if decision.lowering is Lowering.INLINED:  # so that half-precision values and fragility pass through
            return self.add_program(equation.params["jaxpr"], inputs, region, source)
        operation = self._operation(equation, decision, region)
        outputs = self._add(operation, equation, inputs, decision, source, decision.cheap or name in primitives.CHEAP)
        if decision.lowering is Lowering.WIDE_MATMUL:
            outputs[0].dtype = outputs[0].traced_dtype
        return outputs

    def _operation(self, equation: Any, decision: Decision, region: Region) -> Callable[..., list[Any]]:
        name = equation.primitive.name
        if decision.lowering is Lowering.WIDE_MATMUL:
            return _dot_with_wide_result(equation)
        if decision.lowering is Lowering.MATMUL:
            return functools.partial(_bind, equation, {"preferred_element_type": self.dtype})
        if decision.lowering is Lowering.REBUILT:
            recompute = self.interpreter.recompute and name not in ("remat2", *primitives.CUSTOM_CALLS)
            inner = dataclasses.replace(self.interpreter, region=region, recompute=recompute)
            return functools.partial(nested.REBUILDERS[name], inner, equation)
        retyped = {"new_dtype": self.dtype} if decision.narrow and name == "convert_element_type" else {}
        return functools.partial(_bind, equation, retyped)

    def _add(
        self,
        operation: Callable[..., list[Any]],
        equation: Any,
        inputs: Sequence[Value],
        decision: Decision,
        source: Any,
        cheap: bool = False,
    ) -> list[Value]:
        def dtype_for(traced_dtype: Any) -> Any:
            return self.dtype if decision.narrow and traced_dtype == np.float32 else traced_dtype

        self.findings.narrowed |= decision.narrow
        saturate = self.interpreter.level.saturates and equation.primitive.name not in primitives.MATMULS
        operands = [self.cast(value, dtype_for(value.traced_dtype), source, saturate) for value in inputs]
        traced_dtypes = [getattr(var.aval, "dtype", None) for var in equation.outvars]
        outputs = [Value(dtype, dtype_for(dtype), decision.fragile) for dtype in traced_dtypes]
        linear = equation.primitive.name in primitives.LINEAR
        # A custom call's parameters are closures, which never compare equal and may not hash.
        params = (id(equation),) if equation.primitive.name in primitives.CUSTOM_CALLS else equation.params.items()
        key = (equation.primitive, *params, equation.ctx, decision.narrow)
        self._append(Step(operation, key, operands, outputs, source, cheap and not equation.effects, linear))
        return outputs

    def cast(self, value: Value, dtype: Any, source: Any, saturate: bool = False) -> Value:
        """`value` in `dtype`. With `saturate`, a fragile value such as a mask of -1e9 stays finite."""
        if value.dtype == dtype:
            return value
        if dtype in value.casts:
            return value.casts[dtype]
        limit = float(jnp.finfo(dtype).max) if saturate and value.fragile else None
        result = Value(value.traced_dtype, dtype, value.fragile, value.is_constant)
        if value.is_constant:
            with np.errstate(over="ignore"):
                result.array = np.asarray(np.clip(value.array, -limit, limit) if limit else value.array, dtype)
            return result
        if self.interpreter.exact_lines and value.is_narrowed and value.producer is not None:
            source = value.producer.source  # its derivative narrows the gradient of that operation's result
        self._append(
            Step(functools.partial(_convert, dtype, limit), (dtype, limit), [value], [result], source, True, True)
        )
        # A weight is cast anew for each use, so that its gradients add up in float32.
        if value.producer is not None:
            value.casts[dtype] = result
        return result

    def _append(self, step: Step) -> None:
        for value in step.outputs:
            value.producer = step
        self.steps.append(step)


def _bind(equation: Any, changed_params: dict[str, Any], *inputs: Any) -> list[Any]:
    return _jaxprs.bind(equation, inputs, **changed_params)


def _convert(dtype: Any, limit: float | None, array: Any) -> list[Any]:
    return [lax.convert_element_type(jnp.clip(array, -limit, limit) if limit else array, dtype)]


def _dot_with_wide_result(equation: Any) -> Callable[..., list[Any]]:
    """A dot of half operands with a float32 result, whose backward dots stay in half precision."""

    @jax.custom_jvp
    def dot(left: Any, right: Any) -> list[Any]:
        return _jaxprs.bind(equation, (left, right), preferred_element_type=np.dtype(np.float32))

    @functools.partial(dot.defjvp, symbolic_zeros=True)
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        left, right = primals
        terms = [
            _jaxprs.bind(equation, pair, preferred_element_type=left.dtype)[0]
            for pair in ((tangents[0], right), (left, tangents[1]))
            if not any(isinstance(operand, SymbolicZero) for operand in pair)
        ]
        return dot(left, right), [functools.reduce(lax.add, terms).astype(np.float32)]

    return dot


def _only_feeding(jaxpr: Any, positions: Collection[int]) -> set[int]:
    """The indices of the equations that serve the results at `positions` and nothing else, back to a matmul."""
    if not positions:
        return set()
    serving: set[Any] = set()
    elsewhere: set[Any] = set()
    for position, atom in enumerate(jaxpr.outvars):
        if isinstance(atom, core.Var):
            (serving if position in positions else elsewhere).add(atom)
    indices = set()
    for index, equation in reversed(list(enumerate(jaxpr.eqns))):
        operands = [atom for atom in equation.invars if isinstance(atom, core.Var)]
        parts = (equation, *_jaxprs.nested_equations(equation))
        if elsewhere.isdisjoint(equation.outvars) and not any(map(primitives.is_narrowable_matmul, parts)):
            if not serving.isdisjoint(equation.outvars):
                indices.add(index)
                serving.update(operands)
        else:
            elsewhere.update(operands)
    return indices
