"""`analyze`: one batch, measured in both passes."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from lossscale._util.checks import check_callable, is_real_scalar
from lossscale._util.trees import PyTree, has_tracer
from lossscale.casting.policy import Float8Policy, Policy
from lossscale.casting.selectors import Overrides, Selectors
from lossscale.casting.settings import Settings
from lossscale.diagnostics._measure.programs import Subject, computed_types
from lossscale.diagnostics._measure.replay import Site
from lossscale.diagnostics._measure.stacks import stacked_axes
from lossscale.diagnostics._measure.survey import Origin, Survey
from lossscale.diagnostics._measure.yardstick import Yardstick
from lossscale.diagnostics._search import remedies
from lossscale.diagnostics._search.distortion import find_distortion
from lossscale.diagnostics.comparison import Tolerance, default_tolerance
from lossscale.diagnostics.distortion import Distortion
from lossscale.diagnostics.report import Cause, Findings, NonFinite, Phase, Report, listed
from lossscale.finite import all_finite, nonfinite_paths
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
    argnums: Any = 0,
) -> Report:
    """Runs one batch under autocast and in float32, and reports what half precision does to the loss and gradient.

    The float32 run also widens half-precision weights and the model's own casts, so the report covers those too.
    Where the two differ by more than `tolerance` it searches for the places at fault, and prints its progress if
    that takes long. It works on copies, so no statistic, random stream or Ref changes. Call it outside `jit`.

    Args:
        loss_fn: Your loss function, not yet autocast. It returns the loss or `(loss, aux)`.
        params: Its first argument, usually the parameters: a pytree, or an NNX or Equinox module.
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
        argnums: The arguments of `loss_fn` to differentiate, as for `value_and_grad`: an int, an `nnx.DiffState` or
            a sequence of them. Integer arrays are left out.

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
    settings = Settings.of(
        policy, level=level, allow=allow, deny=deny, overrides=overrides, scaling=scaling, reduce_dtype=reduce_dtype
    )
    return analyze_call(loss_fn, (params, *args), settings, loss_scale=loss_scale, tolerance=tolerance, argnums=argnums)


def analyze_call(
    fn: Callable[..., Any], args: Sequence[Any], settings: Settings, *, loss_scale: Any, tolerance: Any, argnums: Any
) -> Report:
    """`analyze` with checked settings."""
    check_callable(fn)
    if has_tracer(args):
        raise TypeError("analyze needs concrete values but its arguments are being traced. Call it outside jit.")
    if not is_real_scalar(loss_scale) and not isinstance(loss_scale, bool | str | None):
        loss_scale = on_host(get_scaler(loss_scale).loss_scale).min()
    scale = scale_setting("loss_scale", loss_scale)
    scale = 1.0 if settings.scales_each_tensor else scale  # each tensor's own scale cancels it
    given = None if tolerance is None else Tolerance.of(tolerance)
    return _Analysis(Subject.of(fn, args, argnums, settings), scale, given).report()


class _Analysis:
    """One subject's real run and float32 run, and the steps from them to a report.

    Attributes:
        forward: The survey of the real forward pass, widened so that one overflow does not hide the next.
        backward: The same for the backward pass.
        own_types: The narrow types that the model itself rounds to, with or without autocast.
    """

    def __init__(self, subject: Subject, scale: float, tolerance: Tolerance | None) -> None:
        self.settings, self.scale = subject.settings, scale
        self.loss_program = subject.loss_program(quiet=not self.settings.narrows)
        self.gradient_program = subject.gradient_program(locate=True)
        self.subject, written = subject.trace_as_written()
        self.own_types = computed_types(written) & computed_types(self.loss_program)
        tolerance = tolerance or default_tolerance(self.settings, self.own_types)

        self.forward = Survey.of_loss(self.loss_program, widened=True)
        self.backward = Survey.of_gradient(self.gradient_program, scale, widened=True)
        outcome = self.gradient_program.run(scale)
        arguments = subject.by_path([subject.args[position] for position in subject.positions])
        self.parameters = {path: x for path, x in arguments.items() if path in outcome.grads}
        self.reference, program = self.subject.in_float32(written)
        self.yardstick = Yardstick(program, tolerance, stacked_axes(written, self.parameters))
        self.errors = self.yardstick.measure(outcome)

    def report(self) -> Report:
        settings, modules = self.settings, set(self.forward.tallies)
        suggested_scale = 1.0 if settings.scales_each_tensor else remedies.suggest_scale(self.backward.tallies.values())
        found = self._forward_finding() or self._backward_finding()
        fails_in_float32 = found is not None and found.cause in ("input", "float32")
        denied: list[str] | None = []
        if self.forward.overflows or (found and found.phase == "forward" and found.cause == "rounding"):
            denied = remedies.suggest_deny(self.subject, self.forward, fails_in_float32=fails_in_float32)
        findings, distortion = Findings(), None
        if denied is not None and not fails_in_float32:
            findings, distortion = self._search(denied, suggested_scale)

        own = min(self.own_types, key=lambda dtype: jnp.finfo(dtype).nmant, default=None)
        dtype = own if own and own.itemsize == 2 and not settings.narrows else settings.policy.compute_dtype
        added = remedies.condensed([*(denied or ()), *findings.to_deny], modules)
        return Report.of(
            dtype=dtype.name,
            loss_scale=self.scale,
            forward=self.forward.tallies,
            backward=self.backward.tallies,
            errors=self.errors,
            first_nonfinite=found,
            distortion=distortion,
            suggested_scale=suggested_scale,
            suggested_deny=[*settings.lists.deny, *added],
            _findings=dataclasses.replace(findings, culprits=remedies.condensed([*findings.culprits], modules)),
            _precision="float8" if isinstance(settings.policy, Float8Policy) else dtype.name,
            _scales_each_tensor=settings.scales_each_tensor,
            _deny_repairs=bool(denied),
            _own_precision=own.name if own else "",
            _caveats=tuple(self._caveats(found)),
        )

    def _search(self, denied: list[str], suggested_scale: float) -> tuple[Findings, Distortion | None]:
        """What is still wrong with `denied` in float32, and what cures it."""
        subject, yardstick, errors = self.subject, self.yardstick, self.errors
        has_own_float16 = np.dtype(np.float16) in self.own_types and not self.settings.scales_each_tensor
        needs_scale = self.settings.needs_loss_scale or has_own_float16
        training_scale = DEFAULT_INIT_SCALE if self.scale == 1 and needs_scale else self.scale
        distortion = find_distortion(self.reference, self.loss_program, yardstick, training_scale)
        scale = suggested_scale if errors.excess > 1 and needs_scale else self.scale
        if distortion:  # the same distortion on both sides leaves only the rounding
            yardstick = Yardstick(yardstick.program, yardstick.tolerance, yardstick.stacks, scale)
        if denied or distortion or scale != self.scale:
            program = subject.denying(denied).gradient_program() if denied else self.gradient_program
            errors = yardstick.measure(program.run(scale))
        findings = remedies.find_remedies(subject, self.forward, yardstick, scale, errors, denied)
        if self.own_types and not (findings.is_cured or findings.alternative):
            findings = remedies.blame_own_types(subject, yardstick, scale, findings, errors)
        return findings, distortion

    def _forward_finding(self) -> NonFinite | None:
        if not all_finite(self.yardstick.exact.loss):
            origin = Survey.of_loss(self.reference.loss_program(), widened=True).origin
            return self._float32_finding("forward", origin)
        if self.forward.overflows:  # also if a later step, such as a tanh, hides it from the loss
            return _finding("forward", "overflow", self.forward.overflows[0])
        origin = None if math.isfinite(self.errors.loss) else Survey.of_loss(self.loss_program, widened=False).origin
        return _finding("forward", "rounding", origin.site) if origin else None

    def _backward_finding(self) -> NonFinite | None:
        if not all_finite(self.yardstick.exact.grads):
            origin = Survey.of_gradient(self.reference.gradient_program(locate=True), 1, widened=True).origin
            return self._float32_finding("backward", origin)
        if math.isfinite(self.errors.gradient):
            return None
        origin = Survey.of_gradient(self.gradient_program, self.scale, widened=False).origin
        return _finding("backward", "overflow" if origin.scaled else "rounding", origin.site) if origin else None

    def _float32_finding(self, phase: Phase, origin: Origin | None) -> NonFinite:
        if origin is None or not origin.given:
            return _finding(phase, "float32", origin and origin.site)
        args = list(self.subject.args)
        params = args.pop(self.subject.positions[0])
        return _finding(phase, "input", origin.site, tuple(nonfinite_paths({"args": args, "params": params})))

    def _caveats(self, found: NonFinite | None) -> Iterator[str]:
        if kernels := list(dict.fromkeys(site.primitive for site in self.yardstick.left_narrow)):
            yield f"The float32 run could not widen {listed(kernels)}, so the rounding in there is not measured."
        if found and found.cause == "float32" and np.dtype(np.float16) in self.own_types:
            yield (
                "Also check the constants that the model writes in float16, which that run cannot widen: an epsilon "
                "of 1e-8 is zero there, and a mask of -1e9 is -inf."
            )
        in_float8 = [path or "the parameter" for path, x in self.parameters.items() if x.dtype.itemsize == 1]
        if in_float8 and self.errors.excess > 1:
            yield (
                f"The gradient of {listed(in_float8)} is itself rounded to float8: "
                "use argnums to leave frozen weights out."
            )


def _finding(phase: Phase, cause: Cause, site: Site | None, inputs: tuple[str, ...] = ()) -> NonFinite:
    place = (site.region.path, site.primitive, site.line) if site else ("", "", "")
    return NonFinite(phase, *place, cause, inputs)
