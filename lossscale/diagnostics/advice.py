"""The one sentence that a report opens with: what is wrong, and what to do."""

import os
from typing import TYPE_CHECKING

from lossscale.diagnostics.comparison import percent
from lossscale.scalers import readable

if TYPE_CHECKING:
    from lossscale.diagnostics.report import NonFinite, Report

# The share of flushed gradient values from which the advice mentions underflow.
_NOTABLE_SHARE = 0.01
_NAMED_PLACES = 3


def advise(report: "Report") -> str:
    if report.first_nonfinite:
        return _on_nonfinite(report, report.first_nonfinite)
    if rule := report.distortion:
        call = f", called at {os.path.basename(rule.call)}," * (rule.call != rule.source)
        return (
            f"The backward rule at {rule.source}{call} is not linear, so a loss scale of {readable(rule.loss_scale)} "
            f"moves a gradient by {percent(rule.error)}: use scaling='per_tensor' or bfloat16, which need no loss "
            "scale, or move that step into the optimizer."
        )
    if report._findings.culprits:
        return _on_culprits(report)
    return _on_accurate(report) if report.is_accurate else _on_inaccurate(report)


def place_of(path: str) -> str:
    return f"in {path}" if path else "at the top level"


def _on_nonfinite(report: "Report", found: "NonFinite") -> str:
    where, scale = place_of(found.path), readable(report.suggested_scale)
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
        deny = f", and {_deny(report)}" if report._findings.culprits else ""
        return (
            f"Backward overflow {where} at scale {readable(report.loss_scale)}: start from scale {scale}{floor}{deny}."
        )
    if report._deny_repairs or report._findings.culprits:
        remedy = _deny(report)
    else:
        remedy = "compute that line and its inputs in float32, with full_precision() and no half dtype of its own"
    if found.cause == "overflow":
        return f"Forward overflow {where}, which no loss scale can cure: {remedy}{_or_else(report, 'better,')}."
    return (
        f"Rounding to {report._precision} makes the {found.phase} pass non-finite {where}: {remedy}{_or_else(report)}."
    )


def _on_culprits(report: "Report") -> str:
    findings = report._findings
    places = ", ".join(findings.culprits[:_NAMED_PLACES]) + " and more" * (len(findings.culprits) > _NAMED_PLACES)
    damage = findings.damage or "sums that float32 gives exactly are rounded"
    left = "" if findings.is_cured else ", which leaves only rounding that is spread over the model"
    return f"Because of {report._precision} in {places}, {damage}: {_deny(report)}{left}{_or_else(report)}."


def _on_accurate(report: "Report") -> str:
    if report._scales_each_tensor:
        how = "train with no loss scale, since each tensor has a scale of its own"
    else:
        how = f"train from scale {readable(report.suggested_scale)}" if report._dtype == "float16" else "train as is"
    return f"Nothing is non-finite, and {report._precision} is within tolerance of float32: {how}."


def _on_inaccurate(report: "Report") -> str:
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


def _underflow(report: "Report") -> str:
    worst = max((values.flushed for values in report.backward.values()), default=0)
    if worst < _NOTABLE_SHARE or report._scales_each_tensor:
        return ""
    path, values = next(item for item in report.backward.items() if item[1].flushed >= worst / 2)
    return f"Underflow in the backward pass, first {place_of(path)}, where {values.flushed:.0%} of values flush to zero"


def _deny(report: "Report") -> str:
    return f"pass deny={report.suggested_deny!r} to autocast"


def _or_else(report: "Report", opening: str = "or") -> str:
    alternative = report._findings.alternative
    return f"; {opening} use {alternative}, which is within tolerance and needs no list" if alternative else ""
