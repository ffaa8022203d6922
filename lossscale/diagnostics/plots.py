"""The figures. matplotlib is imported only when one is drawn."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossscale.diagnostics.summaries import EXPONENTS, Limits
from lossscale.scalers import readable

_BLUE, _ORANGE, _RED = "#0072b2", "#e69f00", "#d5321e"


def _stacked_axes(count: int, **options: Any) -> tuple[Any, Any]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install it with: pip install matplotlib") from error
    size = (8, 0.8 + 2.1 * count)
    figure, axes = pyplot.subplots(count, figsize=size, sharex=True, squeeze=False, layout="constrained", **options)
    return figure, axes[:, 0]


def exponents(histogram: np.ndarray, dtype: str, flushed_by_scale: Mapping[float, float]) -> Any:
    """One panel for each scale."""
    figure, panels = _stacked_axes(len(flushed_by_scale), sharey=True)
    flush, normal, overflow = np.log2(Limits.of(dtype))
    shares = 100 * histogram / max(histogram.sum(), 1)
    # A few tiny outliers would squeeze the rest, but every large one matters.
    seen = EXPONENTS[(np.cumsum(shares) > 0.05) & (shares > 0)]
    shifts = [math.log2(scale) for scale in flushed_by_scale]
    low = min([flush - 6, *(seen[:1] + min(shifts) - 1)])
    high = max([overflow + 6, *(seen[-1:] + max(shifts) + 2)])
    for axes, shift, (scale, flushed) in zip(panels, shifts, flushed_by_scale.items(), strict=True):
        axes.axvspan(low, flush, color="0.8", label="flushes to zero")
        axes.axvspan(flush, normal, color=_ORANGE, alpha=0.25, linewidth=0, label="subnormal")
        axes.axvspan(overflow, high, color=_RED, alpha=0.25, linewidth=0, label="overflows")
        axes.bar(EXPONENTS + shift, shares, width=0.9, align="edge", color=_BLUE)
        title = "Unscaled" if scale == 1 else f"At scale {readable(scale)}"
        axes.set_title(f"{title}: {flushed:.1%} of {dtype} gradient values flush to zero", loc="left")
        axes.set(xlim=(low, high), ylabel="% of values")
    panels[-1].set_xlabel("log2 of the magnitude")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def training(columns: Mapping[str, np.ndarray]) -> Any:
    """The loss if there is one, the scale, and the count of skipped steps."""
    steps, has_loss = columns["step"], bool(np.isfinite(columns["loss"]).any())
    figure, panels = _stacked_axes(2 + has_loss, height_ratios=[3] * (1 + has_loss) + [2])
    if has_loss:
        losses = np.where(np.isfinite(columns["loss"]), columns["loss"], np.nan)
        panels[0].plot(steps, losses, color=_BLUE, marker="." if len(steps) < 50 else "")
        wide = 0 < 20 * np.nanmin(losses) < np.nanmax(losses)
        panels[0].set(ylabel="loss", yscale="log" if wide else "linear")
    scale_axes, skip_axes = panels[-2:]
    scales, skips = columns["loss_scale"], columns["skipped_steps"]
    scale_axes.step(steps, scales, where="post", color=_BLUE)
    skipped = ~columns["finite"] | (np.diff(skips, prepend=skips[0]) > 0)
    if skipped.any():
        scale_axes.plot(steps[skipped], scales[skipped], "x", color=_RED, label="skipped")
        scale_axes.legend()
    scale_axes.set_yscale("log", base=2)
    scale_axes.set(ylabel="loss scale", ylim=(scales.min() / 2.5, scales.max() * 2.5))
    skip_axes.step(steps, skips, where="post", color=_RED)
    skip_axes.set(xlabel="step", ylabel="skipped steps", ylim=(-0.1 * max(skips.max(), 1), 1.2 * max(skips.max(), 1)))
    skip_axes.locator_params(integer=True)
    for axes in panels:
        axes.grid(alpha=0.3)
    return figure
