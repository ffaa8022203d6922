"""What to change: a deny list that makes the forward pass finite, and a scale that fits the gradients."""

import math
import os
from collections.abc import Collection, Iterable
from typing import Any

import jax.numpy as jnp

from lossscale._util import paths
from lossscale.diagnostics.programs import Subject
from lossscale.diagnostics.replay import Site
from lossscale.diagnostics.summaries import Limits, Tally
from lossscale.diagnostics.survey import Survey
from lossscale.scalers import DEFAULT_MAX_SCALE, SMALLEST_SCALE

# Gradients may grow this many times over before the suggested scale overflows.
_HEADROOM = 16
_MAX_GUESSES = 4


def suggest_scale(gradient_tallies: Iterable[Tally]) -> float:
    largest = max((tally.largest for tally in gradient_tallies if tally.dtype == "float16"), default=0)
    if not largest:
        return 1.0
    exponent = math.floor(math.log2(Limits.of(jnp.float16).overflow / _HEADROOM / largest))
    return min(max(2.0**exponent, SMALLEST_SCALE), DEFAULT_MAX_SCALE)


def suggest_deny(subject: Subject, survey: Survey) -> list[str] | None:
    """What must join the subject's deny list, checked by running with it. None if nothing helps."""

    def program(added: list[str]) -> Any:
        return subject.denying(added).loss_program()

    added: list[str] = []
    while survey.overflows:  # denying one module can move an overflow to the next
        new = [x for x in dict.fromkeys(map(_selector, survey.overflows)) if x and x not in added]
        if not new:
            return None
        added += new
        survey = Survey.of_loss(program(added), widened=True)
    # Where float32 fails too, no run can be clean.
    origin = None if survey.origin else Survey.of_loss(program(added), widened=False).origin
    if origin is None:
        return added
    suspects = [x for x in (_selector(origin.site) if origin.site else "", *_by_flushed_share(survey)) if x]
    for guess in [*([x] for x in suspects[:_MAX_GUESSES]), suspects]:
        if Survey.of_loss(program([*added, *guess]), widened=False).origin is None:
            return [*dict.fromkeys([*added, *guess])]
    return None


def _selector(site: Site) -> str:
    """A module's path or, outside every module, a line."""
    return paths.literal(site.region.path) or os.path.basename(site.line)


def _by_flushed_share(survey: Survey) -> list[str]:
    shares = {path: tally.share(tally.flushed) for path, tally in survey.tallies.items() if tally.flushed}
    return [paths.literal(path) for path in sorted(shares, key=shares.__getitem__, reverse=True)]


def condensed(selectors: list[str], modules: Collection[str]) -> list[str]:
    """Drops paths below another, and joins numbered ones in a glob where that covers nothing else."""

    def covered(patterns: Iterable[str]) -> set[str]:
        return {path for pattern in patterns for path in modules if paths.covers(pattern, path)}

    outermost = [x for x in selectors if not any(other != x and paths.covers(other, x) for other in selectors)]
    families: dict[str, list[str]] = {}
    for selector in outermost:
        families.setdefault(paths.without_numbers(selector), []).append(selector)
    return [
        selector
        for pattern, members in families.items()
        for selector in ([pattern] if len(members) > 2 and covered([pattern]) == covered(members) != set() else members)
    ]
