"""Finding a backward rule whose result is not proportional to its input, which a loss scale then distorts."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lossscale._jax import frames, jaxprs
from lossscale._util.trees import is_inexact
from lossscale.diagnostics._measure.programs import Subject
from lossscale.diagnostics._measure.replay import Noted, Replay, Site
from lossscale.diagnostics._measure.summaries import distance
from lossscale.diagnostics._measure.yardstick import Yardstick
from lossscale.diagnostics.distortion import Distortion

# A power of two scales float32 exactly, so any real difference is the rule's doing.
_NOTABLE_ERROR = 1e-3


class _Note(NamedTuple):
    scaled: bool = False  # it derives from the loss scale
    origin: Site | None = None  # where it stopped being proportional to the scale


def _has_backward_rule(program: Any) -> bool:
    """Whether a program has a hand-written derivative. JAX's own are all linear."""
    names = {equation.primitive.name for equation in jaxprs.equations(program.jaxpr)}
    return not names.isdisjoint({"custom_vjp_call", "linear_call", "call_hi_primitive"})


def find_distortion(in_float32: Subject, loss_program: Any, yardstick: Yardstick, scale: float) -> Distortion | None:
    if scale == 1 or not _has_backward_rule(loss_program):
        return None
    scale = 2.0 ** round(math.log2(scale))
    scaled = yardstick.program.run(scale).grads
    errors = {path: distance(scaled[path], exact).error for path, exact in yardstick.exact.grads.items()}
    harmed = {path: error for path, error in errors.items() if error > _NOTABLE_ERROR}
    if not harmed:
        return None
    worst = max(harmed, key=harmed.__getitem__)
    site = _origins(in_float32, scale)[worst]
    if site is None:
        return None
    source, call = _rule_and_call(in_float32.loss_program(), site)
    return Distortion(site.region.path, source, call, scale, harmed[worst])


def _rule_and_call(loss_program: Any, site: Site) -> tuple[str, str]:
    """Before 0.12.2, JAX gives a backward rule's operations the line of the call, so the rule's own is looked up."""
    calls = collections.defaultdict(list)
    for equation in jaxprs.equations(loss_program.jaxpr):
        if equation.primitive.name == "custom_vjp_call":
            calls[frames.user_line(equation.source_info)].append(equation)
    # Outermost first: a jitted function that a rule uses, such as jnp.clip, keeps the line of its first trace.
    lines = filter(None, map(frames.user_line, reversed(site.sources)))
    line = next((line for line in lines if line in calls), None)
    if line is None:
        return site.line, next(iter(calls)) if len(calls) == 1 else site.line
    rules = {_line_of_rule(call) or line for call in calls[line]}
    return rules.pop() if len(rules) == 1 else line, line


def _line_of_rule(call: Any) -> str:
    defined_at = call.params["bwd"].debug_info.func_src_info.rpartition(" at ")[2]
    if frames.is_users(defined_at.rpartition(":")[0]):
        return defined_at
    if any(atom.aval.sharding.mesh.manual_axes for atom in call.outvars):
        return ""  # it cannot be traced outside its shard_map
    # Equinox, Flax and jax.custom_gradient wrap the user's rule in their own, so it is traced to see whose code runs.
    lines = (frames.user_line(equation.source_info) for equation in _backward_equations(call))
    return next((line for line in lines if line != frames.callers_line()), "")


def _backward_equations(call: Any) -> list[Any]:
    """The equations of the backward rule of a `custom_vjp_call`, with their own lines."""

    def derivative(*operands: Any) -> Any:
        varied = {index: x for index, x in enumerate(operands) if index >= call.params["num_consts"] and is_inexact(x)}

        def of_varied(values: dict[int, Any]) -> list[Any]:
            return jaxprs.bind(call, [values.get(index, x) for index, x in enumerate(operands)])

        return jax.jvp(of_varied, (varied,), (varied,))

    equations = jax.make_jaxpr(derivative)(*(atom.aval for atom in call.invars)).eqns
    linear = next((equation for equation in equations if equation.primitive.name == "custom_lin"), None)
    if linear is None:
        return []

    def backward(*residuals_and_cotangents: Any) -> None:
        linear.params["bwd"].call_wrapped(*residuals_and_cotangents)

    atoms = (*linear.invars[: linear.params["num_res"]], *linear.outvars)
    return jax.make_jaxpr(backward)(*(atom.aval for atom in atoms)).eqns


def _origins(in_float32: Subject, scale: float) -> dict[str, Site | None]:
    """Runs the gradient unscaled and scaled, and compares the two runs value by value."""
    program = in_float32.gradient_program(locate=True)
    unscaled_norms: list[float] = []

    def note_norm(site: Site | None, dtype: Any, array: Any, operands: Sequence[_Note]) -> _Note:
        scaled = any(note.scaled for note in operands)
        if scaled:
            unscaled_norms.append(_norm(dtype, array))
        return _Note(scaled)

    Replay(note_norm, widened=True).run(program.jaxpr, [Noted(jnp.float32(1), _Note(scaled=True))])
    expected = iter(unscaled_norms)

    def compare(site: Site | None, dtype: Any, array: Any, operands: Sequence[_Note]) -> _Note:
        if not any(note.scaled for note in operands):
            return _Note()
        origin = next((note.origin for note in operands if note.origin), None)
        is_proportional = math.isclose(_norm(dtype, array), scale * next(expected, math.nan), rel_tol=1e-6)
        if site is None or not site.region.decided:  # the scaling and unscaling around the user's function
            return _Note(True, origin)
        return _Note(True, None if is_proportional else origin or site)

    results = Replay(compare, widened=True).run(program.jaxpr, [Noted(jnp.float32(scale), _Note(scaled=True))])
    return {path: result.note.origin for path, result in program.outcome_of(results).grads.items()}


def _norm(dtype: Any, array: Any) -> float:
    return distance(array, array).norm if dtype is not None and jnp.issubdtype(dtype, jnp.number) else 0.0
