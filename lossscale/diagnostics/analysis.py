"""`analyze`: one batch, measured in both passes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jax.typing import DTypeLike

from lossscale._util.checks import check_callable, is_real_scalar
from lossscale._util.trees import PyTree, has_tracer
from lossscale.casting.policy import Float8Policy, Policy
from lossscale.casting.selectors import Overrides, Selectors
from lossscale.casting.settings import Settings
from lossscale.diagnostics._measure.programs import GradientProgram, Subject
from lossscale.diagnostics._measure.replay import Site
from lossscale.diagnostics._measure.survey import Origin, Survey
from lossscale.diagnostics._measure.yardstick import Yardstick
from lossscale.diagnostics._search import remedies
from lossscale.diagnostics._search.distortion import find_distortion
from lossscale.diagnostics.comparison import Tolerance
from lossscale.diagnostics.report import Cause, Findings, NonFinite, Phase, Report
from lossscale.finite import nonfinite_paths
from lossscale.scalers import DEFAULT_INIT_SCALE, scale_setting
from lossscale.state import get_scaler, on_host


def analyze(
    loss_fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    policy: str | Policy = "mixed_float16",
    loss_scale: Any = 1.0,
    level: str = "O1",
    allow: Selectors = (),
    deny: Selectors = (),
    overrides: Overrides = None,
    scaling: str | None = None,
    reduce_dtype: DTypeLike | None = None,
    tolerance: float | None = None,
) -> Report:
    """Runs one batch under autocast and in float32, and reports what half precision does to the loss and gradient.

    Where the two differ by more than `tolerance` it searches for the places at fault, and prints its progress if
    that takes long. It works on copies, so no statistic, random stream or Ref changes. Call it outside `jit`.

    Args:
        loss_fn: Your float32 loss function, not yet autocast. It returns the loss or `(loss, aux)`.
        params: What the gradient is taken of: a pytree, or an NNX or Equinox module.
        *args: The other arguments, such as one batch.
        policy: As for `autocast`.
        loss_scale: The scale to judge the backward pass at: a number, or whatever `get_scaler` takes.
        level: As for `autocast`.
        allow: As for `autocast`.
        deny: As for `autocast`.
        overrides: As for `autocast`.
        scaling: As for `autocast`.
        reduce_dtype: As for `autocast`.
        tolerance: The relative error of the loss and of the gradient that counts as ordinary rounding. By default
            these are 0.5% and 5% for float16, 2% and 15% for bfloat16, and 5% and 50% for float8.

    Returns:
        A `Report`, which prints as a verdict and a table.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> def loss_fn(w, x):
        ...     with jax.named_scope("head"):
        ...         return (x @ w).mean()
        >>> report = analyze(loss_fn, jnp.full((2, 2), 300.0), jnp.full((2, 2), 300.0))
        >>> report.first_nonfinite.phase, report.first_nonfinite.primitive, report.suggested_deny
        ('forward', 'dot_general', ['head'])
    """
    check_callable(loss_fn)
    if has_tracer((params, args)):
        raise TypeError("analyze needs concrete values but its arguments are being traced. Call it outside jit.")
    if not is_real_scalar(loss_scale) and not isinstance(loss_scale, bool | str | None):
        loss_scale = on_host(get_scaler(loss_scale).loss_scale).min()
    scale = scale_setting("loss_scale", loss_scale)
    settings = Settings.of(
        policy, level=level, allow=allow, deny=deny, overrides=overrides, scaling=scaling, reduce_dtype=reduce_dtype
    )
    scale = 1.0 if settings.scales_each_tensor else scale  # each tensor's own scale cancels it
    return _report(Subject(loss_fn, (params, *args), settings), scale, Tolerance.of(tolerance, settings))


def _report(subject: Subject, scale: float, tolerance: Tolerance) -> Report:
    settings = subject.settings
    loss_program, gradient_program = subject.loss_program(quiet=False), subject.gradient_program(locate=True)
    forward = Survey.of_loss(loss_program, widened=True)
    backward = Survey.of_gradient(gradient_program, scale, widened=True)
    suggested_scale = 1.0 if settings.scales_each_tensor else remedies.suggest_scale(backward.tallies.values())

    yardstick = Yardstick(subject.in_float32().gradient_program(), tolerance)
    errors = yardstick.measure(gradient_program.run(scale))
    found = _forward_finding(subject, loss_program, forward, math.isfinite(errors.loss))
    found = found or _backward_finding(subject, gradient_program, backward, scale, math.isfinite(errors.gradient))
    needs_deny = forward.overflows or (found and found.phase == "forward" and found.cause == "rounding")
    denied = remedies.suggest_deny(subject, forward) if needs_deny else []

    findings, distortion = Findings(), None
    fails_in_float32 = found and found.cause in ("input", "float32")
    if denied is not None and not fails_in_float32:
        training_scale = DEFAULT_INIT_SCALE if scale == 1 and settings.needs_loss_scale else scale
        distortion = find_distortion(subject, loss_program, yardstick, training_scale)
        trial_scale = suggested_scale if errors.excess > 1 and settings.needs_loss_scale else scale
        if distortion:  # the same distortion on both sides leaves only the rounding
            yardstick = Yardstick(yardstick.program, tolerance, trial_scale)
        trial_errors = errors
        if denied or distortion or trial_scale != scale:
            program = subject.denying(denied).gradient_program() if denied else gradient_program
            trial_errors = yardstick.measure(program.run(trial_scale))
        findings = remedies.find_remedies(subject, forward, yardstick, trial_scale, trial_errors, denied)

    modules = set(forward.tallies)
    return Report.of(
        dtype=settings.policy.compute_dtype.name,
        loss_scale=scale,
        forward=forward.tallies,
        backward=backward.tallies,
        errors=errors,
        first_nonfinite=found,
        distortion=distortion,
        suggested_scale=suggested_scale,
        suggested_deny=[*settings.lists.deny, *remedies.condensed([*(denied or ()), *findings.culprits], modules)],
        _findings=dataclasses.replace(findings, culprits=remedies.condensed([*findings.culprits], modules)),
        _precision="float8" if isinstance(settings.policy, Float8Policy) else settings.policy.compute_dtype.name,
        _scales_each_tensor=settings.scales_each_tensor,
        _deny_repairs=bool(denied),
    )


def _forward_finding(subject: Subject, program: Any, widened: Survey, is_finite: bool) -> NonFinite | None:
    if widened.origin:
        return _float32_finding(subject, "forward", widened.origin)
    if widened.overflows:  # also if a later step, such as a tanh, hides it from the loss
        return _finding("forward", "overflow", widened.overflows[0])
    origin = None if is_finite else Survey.of_loss(program, widened=False).origin
    return _finding("forward", "rounding", origin.site) if origin else None


def _backward_finding(
    subject: Subject, program: GradientProgram, widened: Survey, scale: float, is_finite: bool
) -> NonFinite | None:
    if widened.origin:
        return _float32_finding(subject, "backward", widened.origin)
    origin = None if is_finite else Survey.of_gradient(program, scale, widened=False).origin
    return _finding("backward", "overflow" if origin.scaled else "rounding", origin.site) if origin else None


def _float32_finding(subject: Subject, phase: Phase, origin: Origin) -> NonFinite:
    if not origin.given:
        return _finding(phase, "float32", origin.site)
    params, *args = subject.args
    return _finding(phase, "input", origin.site, tuple(nonfinite_paths({"args": args, "params": params})))


def _finding(phase: Phase, cause: Cause, site: Site | None, inputs: tuple[str, ...] = ()) -> NonFinite:
    place = (site.region.path, site.primitive, site.line) if site else ("", "", "")
    return NonFinite(phase, *place, cause, inputs)
