"""What `analyze` returns, and its one sentence of advice."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from lossscale.casting.scopes import Selector
from lossscale.diagnostics import plots, tables
from lossscale.diagnostics.summaries import EXPONENTS, Limits, Tally
from lossscale.scalers import readable

Phase = Literal["forward", "backward"]
Cause = Literal["overflow", "input", "float32", "rounding"]

# The share of flushed gradient values from which the advice mentions underflow.
_NOTABLE_SHARE = 0.01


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
        suggested_deny: The `deny` that was given, and what else keeps the forward pass finite.
        forward: Each module's values by path, in the order in which they ran. A module's own, not its children's.
        backward: The same for gradients.
        loss_scale: The scale that was analysed.
    """

    first_nonfinite: NonFinite | None
    suggested_scale: float
    suggested_deny: list[Selector]
    forward: dict[str, ValueRange]
    backward: dict[str, ValueRange]
    loss_scale: float
    _dtype: str
    _histogram: np.ndarray
    _deny_repairs: bool
    _scales_each_tensor: bool

    @classmethod
    def of(
        cls, *, dtype: str, forward: Mapping[str, Tally], backward: Mapping[str, Tally], deny_repairs: bool, **rest: Any
    ) -> "Report":
        return cls(
            forward=_ranges(forward, 1),
            backward=_ranges(backward, rest["loss_scale"]),
            _dtype=dtype,
            _histogram=sum((tally.histogram for tally in backward.values()), np.zeros(len(EXPONENTS))),
            _deny_repairs=deny_repairs,
            **rest,
        )

    @property
    def advice(self) -> str:
        """One sentence on what went wrong and what to do."""
        found = self.first_nonfinite
        if found is None:
            return self._advice_on_underflow()
        where, scale = _in(found.path), readable(self.suggested_scale)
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
            floor = ", with min_scale as low" if self.suggested_scale < 1 else ""
            return f"Backward overflow {where} at scale {readable(self.loss_scale)}: start from scale {scale}{floor}."
        if self._deny_repairs:
            remedy = f"pass deny={self.suggested_deny!r} to autocast"
        else:
            remedy = "compute that line and its inputs in float32, with full_precision() and no half dtype of its own"
        if found.cause == "overflow":
            return f"Forward overflow {where}, which no loss scale can cure: {remedy}."
        return f"Rounding to {self._dtype} makes the {found.phase} pass non-finite {where}: {remedy}."

    def _advice_on_underflow(self) -> str:
        scale = readable(self.suggested_scale)
        if self._scales_each_tensor:
            return "Nothing is non-finite, and each tensor has a scale of its own: train with no loss scale."
        worst = max((values.flushed for values in self.backward.values()), default=0)
        if worst < _NOTABLE_SHARE:
            return f"Nothing is non-finite and few gradients flush to zero: train from scale {scale}."
        path, values = next(item for item in self.backward.items() if item[1].flushed >= worst / 2)
        problem = (
            f"Underflow in the backward pass, first {_in(path)}, where {values.flushed:.0%} of values flush to zero"
        )
        if self.suggested_scale <= self.loss_scale:
            return f"{problem}: no higher scale is safe, so if training suffers, deny that module and those before it."
        left = self._flushed_share(self.suggested_scale)
        return f"{problem}: start from scale {scale}, which leaves {left:.1%} of all gradients flushed."

    def _flushed_share(self, scale: float) -> float:
        flushed = math.log2(Limits.of(self._dtype, scale).flush) > EXPONENTS
        return float(self._histogram[flushed].sum() / max(self._histogram.sum(), 1))

    def plot(self) -> Any:
        """A matplotlib figure of the gradients' exponents against half precision's range, before and after scaling.

        It shows the scale that was analysed or, if that is 1, the suggested one.
        """
        scale = self.suggested_scale if self.loss_scale == 1 else self.loss_scale
        return plots.exponents(self._histogram, self._dtype, {x: self._flushed_share(x) for x in (1.0, scale)})

    def _facts(self) -> dict[str, str]:
        found = self.first_nonfinite
        place = f"{found.phase} pass, {_in(found.path)}, {found.primitive} at {found.source}" if found else "none"
        return {
            "Analysed": f"{self._dtype} at loss scale {readable(self.loss_scale)}",
            "First non-finite": place,
            "Suggested scale": readable(self.suggested_scale),
            "Suggested deny": repr(self.suggested_deny),
        }

    def __repr__(self) -> str:
        return tables.as_text(self.advice, self._facts(), self.forward, self.backward)

    def _repr_html_(self) -> str:
        return tables.as_html(self.advice, self._facts(), self.forward, self.backward)


def _in(path: str) -> str:
    return f"in {path}" if path else "at the top level"


def _ranges(tallies: Mapping[str, Tally], scale: float) -> dict[str, ValueRange]:
    return {
        path: ValueRange(tally.dtype, tally.largest * scale, *(tally.counts[1:] / max(tally.counts[0], 1)).tolist())
        for path, tally in tallies.items()
    }
