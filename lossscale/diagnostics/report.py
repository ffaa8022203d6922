"""What `analyze` returns."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from lossscale.casting._trace.scopes import Selector
from lossscale.diagnostics import plots, tables
from lossscale.diagnostics.advice import advise, place_of
from lossscale.diagnostics.comparison import Change, Errors, describe_change, percent
from lossscale.diagnostics.distortion import Distortion
from lossscale.diagnostics.remedies import Findings
from lossscale.diagnostics.summaries import EXPONENTS, Limits, Tally
from lossscale.scalers import readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Phase = Literal["forward", "backward"]
Cause = Literal["overflow", "input", "float32", "rounding"]

_LISTED_CHANGES = 3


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
        dtype: The half-precision type of the values counted, or "float32" if the module has none.
        largest: The largest finite magnitude, as float32 computes it.
        flushed: The share of non-zero values that round to zero. `subnormal` and `overflowed` are alike.
    """

    dtype: str
    largest: float
    flushed: float
    subnormal: float
    overflowed: float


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
    _dtype: str
    _precision: str  # the name for the reader: float8 where that is used, although `_dtype` is then bfloat16
    _histogram: np.ndarray
    _errors: Errors
    _findings: Findings
    _deny_repairs: bool
    _scales_each_tensor: bool

    @classmethod
    def of(
        cls, *, dtype: str, forward: Mapping[str, Tally], backward: Mapping[str, Tally], errors: Errors, **rest: Any
    ) -> "Report":
        order = {path: index for index, path in enumerate(forward)}
        by_module = sorted(errors.by_module().items(), key=lambda item: order.get(item[0], len(order)))
        return cls(
            forward=_ranges(forward, 1),
            backward=_ranges(backward, rest["loss_scale"]),
            loss_error=errors.loss,
            gradient_error=errors.gradient,
            module_errors=dict(by_module),
            changed_aux=errors.aux,
            _dtype=dtype,
            _histogram=sum((tally.histogram for tally in backward.values()), np.zeros(len(EXPONENTS))),
            _errors=errors,
            **rest,
        )

    @property
    def advice(self) -> str:
        """The verdict in one sentence: what went wrong, and what to do."""
        return advise(self)

    @property
    def is_accurate(self) -> bool:
        """Whether the run, with the settings and the scale that were given, can stand in for float32."""
        has_finding = self.first_nonfinite or self.distortion or self._findings.culprits
        return not has_finding and self._errors.excess <= 1

    def _flushed_share(self, scale: float) -> float:
        flushed = math.log2(Limits.of(self._dtype, scale).flush) > EXPONENTS
        return float(self._histogram[flushed].sum() / max(self._histogram.sum(), 1))

    def plot(self) -> "Figure":
        """Draws the gradients' exponents against half precision's range, before and after scaling.

        It shows the scale that was analysed or, if that is 1, the suggested one.

        Returns:
            A matplotlib figure.
        """
        scale = self.suggested_scale if self.loss_scale == 1 else self.loss_scale
        return plots.exponents(self._histogram, self._dtype, {x: self._flushed_share(x) for x in (1.0, scale)})

    def plot_errors(self) -> "Figure":
        """Draws each module's gradient error against the tolerance, in the order in which the modules run.

        Returns:
            A matplotlib figure.
        """
        return plots.module_errors(self.module_errors, self._precision, self._errors.tolerance.parameter)

    def _table(self) -> tables.Table:
        found, tolerance = self.first_nonfinite, self._errors.tolerance
        place = f"{found.phase} pass, {place_of(found.path)}, {found.primitive} at {found.source}" if found else "none"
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
            tally.dtype, tally.largest * scale, *map(tally.share, (tally.flushed, tally.subnormal, tally.overflowed))
        )
        for path, tally in tallies.items()
    }
