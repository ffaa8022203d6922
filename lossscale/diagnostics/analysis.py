"""`analyze`: one batch, measured in both passes."""

from collections.abc import Callable
from typing import Any

from lossscale._checks import check_callable, is_real_scalar
from lossscale._trees import PyTree, has_tracer
from lossscale.casting.policy import Policy
from lossscale.casting.selectors import Overrides, Selectors
from lossscale.casting.settings import Settings
from lossscale.diagnostics import repair
from lossscale.diagnostics.programs import Subject
from lossscale.diagnostics.replay import Site
from lossscale.diagnostics.report import Cause, NonFinite, Phase, Report
from lossscale.diagnostics.survey import Origin, Survey
from lossscale.finite import nonfinite_paths
from lossscale.scalers import scale_setting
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
    reduce_dtype: Any = None,
) -> Report:
    """Runs `loss_fn(params, *args)` and its gradient under autocast, and reports what half precision does to them.

    It works on copies of NNX objects, so no statistic or random stream changes. Call it outside `jit`.

    Args:
        loss_fn: Your float32 loss function, not yet autocast. It returns the loss or `(loss, aux)`.
        params: What the gradient is taken of: a pytree, or an NNX or Equinox module.
        *args: The other arguments, such as one batch.
        policy: As for `autocast`, and so are `level`, `allow`, `deny`, `overrides`, `scaling` and `reduce_dtype`.
        loss_scale: The scale to judge the backward pass at: a number, or whatever `get_scaler` takes.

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
    subject = Subject(loss_fn, (params, *args), settings)

    if settings.scales_each_tensor:
        scale = 1.0  # each tensor's own scale cancels it
    loss_program, gradient_program = subject.loss_program(quiet=False), subject.gradient_program()
    forward = Survey.of(loss_program, widened=True)
    backward = Survey.of(gradient_program, widened=True, scale=scale)
    in_forward = _forward_finding(subject, loss_program, forward)
    needs_deny = forward.overflows or (in_forward and in_forward.cause == "rounding")
    suggested_deny = repair.suggest_deny(subject, forward) if needs_deny else None
    return Report.of(
        dtype=subject.settings.policy.compute_dtype.name,
        loss_scale=scale,
        forward=forward.tallies,
        backward=backward.tallies,
        first_nonfinite=in_forward or _backward_finding(subject, gradient_program, backward, scale),
        suggested_scale=1.0 if settings.scales_each_tensor else repair.suggest_scale(backward.tallies.values()),
        _scales_each_tensor=settings.scales_each_tensor,
        suggested_deny=suggested_deny or list(settings.lists.deny),
        deny_repairs=suggested_deny is not None,
    )


def _forward_finding(subject: Subject, program: Any, widened: Survey) -> NonFinite | None:
    if widened.origin:
        return _float32_finding(subject, "forward", widened.origin)
    if widened.overflows:  # also if a later step, such as a tanh, hides it from the loss
        return _finding("forward", "overflow", widened.overflows[0])
    origin = Survey.of(program, widened=False).origin
    return _finding("forward", "rounding", origin.site) if origin else None


def _backward_finding(subject: Subject, program: Any, widened: Survey, scale: float) -> NonFinite | None:
    if widened.origin:
        return _float32_finding(subject, "backward", widened.origin)
    origin = Survey.of(program, widened=False, scale=scale).origin
    return _finding("backward", "overflow" if origin.scaled else "rounding", origin.site) if origin else None


def _float32_finding(subject: Subject, phase: Phase, origin: Origin) -> NonFinite:
    if not origin.given:
        return _finding(phase, "float32", origin.site)
    params, *args = subject.args
    return _finding(phase, "input", origin.site, tuple(nonfinite_paths({"args": args, "params": params})))


def _finding(phase: Phase, cause: Cause, site: Site | None, inputs: tuple[str, ...] = ()) -> NonFinite:
    place = (site.region.path, site.primitive, site.line) if site else ("", "", "")
    return NonFinite(phase, *place, cause, inputs)
