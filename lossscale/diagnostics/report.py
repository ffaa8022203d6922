"""What `analyze` returns, and the sentence of advice that it opens with."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from lossscale.casting._trace.scopes import Selector
from lossscale.diagnostics._measure.summaries import EXPONENTS, Limits, Tally, is_eight_bit, narrowness
from lossscale.diagnostics._show import plots, tables
from lossscale.diagnostics.comparison import Change, Errors, describe_change, percent
from lossscale.diagnostics.distortion import Distortion
from lossscale.scalers import readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Phase = Literal["forward", "backward"]
Cause = Literal["overflow", "input", "float32", "rounding"]

PER_ROW = "scaling='per_row'"

_LISTED_CHANGES = 3
# The share of flushed gradient values from which the advice mentions underflow.
_NOTABLE_SHARE = 0.01
_NAMED_PLACES = 3


class NonFinite(NamedTuple):
    """The first non-finite value that matters.

    Attributes:
        phase: "forward" or "backward".
        path: The module's path; empty outside every module and `jax.named_scope`.
        primitive: The operation that made it. In the backward pass, one from a derivative.
        source: "file:line" in your code.
        cause: "overflow" of half precision; non-finite "input"; "float32", which fails there too;
            or "rounding", as when a value flushes to zero and is then divided by.
        inputs: The arguments that are not finite, if the cause is "input".
    """

    phase: Phase
    path: str
    primitive: str
    source: str
    cause: Cause
    inputs: tuple[str, ...]


class ValueRange(NamedTuple):
    """One module's values in one pass. Gradients are counted at the report's loss scale.

    Attributes:
        dtype: The narrowest type in the module, whose values are the ones counted, or "float32" if it has none.
        largest: The largest finite magnitude before rounding. For a scaled operand, that is after scaling.
        flushed: The share of non-zero values that round to zero. `subnormal` and `overflowed` are alike.
    """

    dtype: str
    largest: float
    flushed: float
    subnormal: float
    overflowed: float


@dataclasses.dataclass(frozen=True)
class Findings:
    """What the search for remedies found, with overflows denied and the loss scale at its suggested value.

    Attributes:
        damage: The largest error in words, if it is beyond tolerance.
        culprits: The places to deny.
        is_cured: With those denied, the run is within tolerance.
        alternative: Other settings that are within tolerance with no place denied.
        is_models_own: The damage is there with no autocast. The culprits are then places for the user to edit.
        precision: The types that the culprits run in, such as "bfloat16" for the last layer of a float8 model.
        float8_weights: The float8 parameters, if only their own gradients are beyond tolerance.
    """

    damage: str = ""
    culprits: Sequence[str] = ()
    is_cured: bool = False
    alternative: str = ""
    is_models_own: bool = False
    precision: str = ""
    float8_weights: Sequence[str] = ()

    @property
    def to_deny(self) -> Sequence[str]:
        return () if self.is_models_own else self.culprits


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of `analyze`. Print it, or end a notebook cell with it.

    Attributes:
        first_nonfinite: Where the loss or the gradients went wrong, or None.
        suggested_scale: The largest power of two that leaves float16 gradients room to grow 16 times.
        suggested_deny: The `deny` that was given, and what else keeps the run finite and accurate.
        forward: Each module's values by path, in the order in which they ran. A module's own, not its children's.
        backward: The same for gradients.
        loss_scale: The scale that was analysed.
        loss_error: The loss's relative distance from the float32 run's. It is infinite if the loss is not finite.
        gradient_error: The same for the whole gradient, in the L2 norm and at `loss_scale`.
        module_errors: The same for each module's own parameters, by path.
        changed_aux: The auxiliary results that are beyond tolerance, or are whole numbers and differ, by path.
        distortion: A backward rule that a loss scale distorts, or None.
    """

    first_nonfinite: NonFinite | None
    suggested_scale: float
    suggested_deny: list[Selector]
    forward: dict[str, ValueRange]
    backward: dict[str, ValueRange]
    loss_scale: float
    loss_error: float
    gradient_error: float
    module_errors: dict[str, float]
    changed_aux: dict[str, Change]
    distortion: Distortion | None
    _dtype: str  # that of the gradients in `_histogram`
    _precision: str  # the name for the reader, such as "float8"
    _histogram: np.ndarray
    _errors: Errors
    _findings: Findings
    _deny_repairs: bool
    _scales_each_tensor: bool
    _own_precision: str = ""  # the coarsest type that the model itself rounds to
    _has_float16_weights: bool = False
    _caveats: Sequence[str] = ()

    @classmethod
    def of(
        cls, *, dtype: str, forward: Mapping[str, Tally], backward: Mapping[str, Tally], errors: Errors, **rest: Any
    ) -> "Report":
        order = {path: index for index, path in enumerate(forward)}
        by_module = sorted(errors.by_module().items(), key=lambda item: order.get(item[0], len(order)))
        histograms = (tally.histogram for tally in backward.values() if narrowness(tally.dtype) == narrowness(dtype))
        return cls(
            forward=_ranges(forward, 1),
            backward=_ranges(backward, 1 if rest["_scales_each_tensor"] else rest["loss_scale"]),
            loss_error=errors.loss,
            gradient_error=errors.gradient,
            module_errors=dict(by_module),
            changed_aux=errors.aux,
            _dtype=dtype,
            _histogram=sum(histograms, np.zeros(len(EXPONENTS))),
            _errors=errors,
            **rest,
        )

    @property
    def advice(self) -> str:
        """The verdict: what went wrong, and what to do. Any caveat follows it."""
        return " ".join([_advise(self), *self._caveats])

    @property
    def is_accurate(self) -> bool:
        """Whether the run, with the settings and the scale that were given, can stand in for float32."""
        has_finding = self.first_nonfinite or self.distortion or self._findings.culprits
        return not has_finding and self._errors.excess <= 1

    def _flushed_share(self, scale: float) -> float:
        flushed = math.log2(Limits.of(self._dtype, scale).flush) > EXPONENTS
        return float(self._histogram[flushed].sum() / max(self._histogram.sum(), 1))

    def plot(self) -> "Figure":
        """Draws the gradients' exponents against their type's range, before and after scaling.

        It shows the scale that was analysed or, if that is 1, the suggested one.

        Returns:
            A matplotlib figure.
        """
        scale = self.suggested_scale if self.loss_scale == 1 else self.loss_scale
        scale = 1.0 if self._scales_each_tensor else scale
        return plots.exponents(self._histogram, self._dtype, {x: self._flushed_share(x) for x in (1.0, scale)})

    def plot_errors(self) -> "Figure":
        """Draws each module's gradient error against the tolerance, in the order in which the modules run.

        Returns:
            A matplotlib figure.
        """
        return plots.module_errors(self.module_errors, self._precision, self._errors.tolerance.parameter)

    def _table(self) -> tables.Table:
        found, tolerance = self.first_nonfinite, self._errors.tolerance
        place = f"{found.phase} pass, {_place_of(found.path)}, {found.primitive} at {found.source}" if found else "none"
        changes = [describe_change(*item) for item in self.changed_aux.items()]
        changes[_LISTED_CHANGES:] = ["more are in .changed_aux"] * (len(changes) > _LISTED_CHANGES)
        judged = self._errors.judged_loss
        of_terms = f", or {tables.error_cell(judged)} of the terms that cancel in it" * (judged < self.loss_error)
        facts = {
            "Analysed": f"{self._precision} at loss scale {readable(self.loss_scale)}",
            "Loss error": f"{tables.error_cell(self.loss_error)}{of_terms} (tolerance {percent(tolerance.loss)})",
            "Gradient error": f"{tables.error_cell(self.gradient_error)} (tolerance {percent(tolerance.gradient)})",
            **({"Changed results": "; ".join(changes)} if changes else {}),
            "First non-finite": place,
            "Suggested scale": readable(self.suggested_scale),
            "Suggested deny": repr(self.suggested_deny),
        }
        return tables.Table(self.advice, facts, self.forward, self.backward, self.module_errors, tolerance.parameter)

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()


def _ranges(tallies: Mapping[str, Tally], scale: float) -> dict[str, ValueRange]:
    return {
        path: ValueRange(
            tally.dtype,
            tally.largest * (1 if is_eight_bit(tally.dtype) else scale),
            *map(tally.share, (tally.flushed, tally.subnormal, tally.overflowed)),
        )
        for path, tally in tallies.items()
    }


def _advise(report: Report) -> str:
    if report.first_nonfinite:
        return _on_nonfinite(report, report.first_nonfinite)
    if rule := report.distortion:
        call = f", called at {os.path.basename(rule.call)}," * (rule.call != rule.source)
        return (
            f"The backward rule at {rule.source}{call} is not linear, so a loss scale of {readable(rule.loss_scale)} "
            f"moves a gradient by {percent(rule.error)}: use scaling='per_tensor' or bfloat16, which need no loss "
            "scale, or move that step into the optimizer."
        )
    if report._findings.float8_weights:
        return f"{on_float8_weights(report._findings.float8_weights)} All else is within tolerance of float32."
    if report._findings.is_models_own:
        return _on_own_types(report)
    if report._findings.alternative == PER_ROW and (flushing := _flushing(report)):
        deny = f"; or {_deny(report)}" * bool(report._findings.culprits and report._findings.is_cured)
        return f"{flushing}, and {report._findings.damage}: use {PER_ROW}, which is within tolerance of float32{deny}."
    if report._findings.culprits:
        return _on_culprits(report)
    return _on_accurate(report) if report.is_accurate else _on_inaccurate(report)


def _place_of(path: str) -> str:
    return f"in {path}" if path else "at the top level"


def _on_nonfinite(report: Report, found: NonFinite) -> str:
    where, scale = _place_of(found.path), readable(report.suggested_scale)
    if found.cause == "input":
        holders = ", ".join(found.inputs[:3]) or "an array that the function closes over"
        only_params = found.inputs and all(name.startswith("params") for name in found.inputs)
        remedy = "restore the last finite checkpoint" if only_params else "clean or drop this batch"
        return f"Non-finite input in {holders}: {remedy}, since no scale or dtype can help."
    if found.cause == "float32":
        return (
            f"The {found.phase} pass is non-finite in float32 too, {where}: guard that line's input, "
            "as with an epsilon under a sqrt or a log, since no scale or dtype can help."
        )
    if found.phase == "backward" and found.cause == "overflow":
        floor = ", with min_scale as low" if report.suggested_scale < 1 else ""
        deny = f", and {_deny(report)}" if report._findings.to_deny else ""
        return (
            f"Backward overflow {where} at scale {readable(report.loss_scale)}: start from scale {scale}{floor}{deny}."
        )
    if report._deny_repairs or report._findings.to_deny:
        remedy = _deny(report)
    else:
        remedy = "compute that line and its inputs in float32, with full_precision() and no half dtype of its own"
    if found.cause == "overflow":
        return f"Forward overflow {where}, which no loss scale can cure: {remedy}{_or_else(report, 'better,')}."
    return (
        f"Rounding to {report._precision} makes the {found.phase} pass non-finite {where}: {remedy}{_or_else(report)}."
    )


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED_PLACES]) + " and more" * (len(names) > _NAMED_PLACES)


def on_float8_weights(paths: Sequence[str]) -> str:
    names = listed([path or "the parameter" for path in paths])
    return f"The gradient of {names} is itself rounded to float8: use argnums to leave frozen weights out."


def _on_own_types(report: Report) -> str:
    findings = report._findings
    where = f" in {listed(findings.culprits)}" if findings.culprits else ""
    remedy = "write it in float32, and let autocast narrow it"
    if findings.culprits:
        remedy = "write that part in float32, and deny it if you use autocast"
    return (
        f"Because of the model's own {report._own_precision}{where}, {findings.damage} even without autocast: {remedy}."
    )


def _on_culprits(report: Report) -> str:
    findings = report._findings
    places = listed(findings.culprits)
    damage = findings.damage or "sums that float32 gives exactly are rounded"
    left = "" if findings.is_cured else ", which leaves only rounding that is spread over the model"
    precision = findings.precision or report._precision
    return f"Because of {precision} in {places}, {damage}: {_deny(report)}{left}{_or_else(report)}."


def _on_accurate(report: Report) -> str:
    if report._has_float16_weights:
        how = f"train from scale {readable(report.suggested_scale)}, since float16 weights need a loss scale"
    elif report._scales_each_tensor:
        how = "train with no loss scale, since the matmuls scale their own operands"
    else:
        how = f"train from scale {readable(report.suggested_scale)}" if report._dtype == "float16" else "train as is"
    return f"Nothing is non-finite, and {report._precision} is within tolerance of float32: {how}."


def _on_inaccurate(report: Report) -> str:
    findings, scale = report._findings, readable(report.suggested_scale)
    underflow = _underflow(report)
    if findings.is_cured:
        problem = underflow or f"At scale {readable(report.loss_scale)} {report._errors.worst}"
        return f"{problem}: start from scale {scale}, which brings it within tolerance of float32."
    if findings.alternative:
        problem = underflow or f"No few places are to blame, but {findings.damage}"
        return f"{problem}: use {findings.alternative}, which is within tolerance of float32."
    return (
        f"Nothing is non-finite, and although {findings.damage or report._errors.worst}, that is rounding spread "
        "over the model, which no short deny list cures: compare a short training run with float32's."
    )


def _underflow(report: Report) -> str:
    worst = max((values.flushed for values in report.backward.values()), default=0)
    if worst < _NOTABLE_SHARE or report._scales_each_tensor:
        return ""
    path, values = next(item for item in report.backward.items() if item[1].flushed >= worst / 2)
    return (
        f"Underflow in the backward pass, first {_place_of(path)}, where {values.flushed:.0%} of values flush to zero"
    )


def _flushing(report: Report) -> str:
    """Names the first module where per-tensor scaling flushes many values to zero, if there is one."""
    ranges = [*report.forward.items(), *report.backward.items()]
    ranges = [item for item in ranges if report._scales_each_tensor or is_eight_bit(item[1].dtype)]
    worst = max((values.flushed for _, values in ranges), default=0)
    if worst < _NOTABLE_SHARE:
        return ""
    path, values = next(item for item in ranges if item[1].flushed >= worst / 4)
    share = f"{values.flushed:.0%} of the {short_name(values.dtype)} values"
    return f"One scale for each tensor flushes {share} {_place_of(path)}"


def short_name(dtype: str) -> str:
    """A type's name without its variant: "float8" for "float8_e4m3fn"."""
    return dtype.partition("_")[0]


def _deny(report: Report) -> str:
    return f"pass deny={report.suggested_deny!r} to autocast"


def _or_else(report: Report, opening: str = "or") -> str:
    alternative = report._findings.alternative
    return f"; {opening} use {alternative}, which is within tolerance and needs no list" if alternative else ""
