"""What brings a run within tolerance of float32: another scale, a deny list or other settings. Each is run."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from lossscale._util import paths
from lossscale.casting import selectors
from lossscale.casting.policy import Float8Policy, get_policy
from lossscale.diagnostics._measure.programs import Subject
from lossscale.diagnostics._measure.replay import Site
from lossscale.diagnostics._measure.summaries import Limits, Tally
from lossscale.diagnostics._measure.survey import Survey
from lossscale.diagnostics._measure.yardstick import Yardstick
from lossscale.diagnostics._search.culprits import Places, Trials, find_cure
from lossscale.diagnostics.comparison import Errors
from lossscale.diagnostics.report import Findings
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


def suggest_deny(subject: Subject, survey: Survey, *, fails_in_float32: bool) -> list[str] | None:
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
    origin = None if fails_in_float32 else Survey.of_loss(program(added), widened=False).origin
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


def find_remedies(
    subject: Subject, survey: Survey, yardstick: Yardstick, scale: float, errors: Errors, denied: Sequence[str]
) -> Findings:
    """Tries the remedies.

    Args:
        subject: The call as it was given.
        survey: Its widened forward pass.
        yardstick: The float32 run.
        scale: The suggested scale.
        errors: Those at that scale with `denied`.
        denied: What must be denied to keep the forward pass finite.
    """
    trials = Trials(lambda more: subject.denying([*denied, *more]).gradient_program().run(scale), yardstick)
    culprits, left = list[str](), errors
    # Whoever gives a tolerance accepts any error within it.
    if subject.settings.narrows and (errors.excess > 1 or (survey.rounded_sums and yardstick.tolerance.is_default)):
        places = Places(site for site in survey.narrowed if not _is_denied(site, denied))
        culprits = [name for name in dict.fromkeys(map(places.name, survey.rounded_sums)) if name in places.names]
        left = trials.run(culprits, "with exact sums in float32") if culprits else errors
        culprits, left = find_cure(trials, places, left, culprits)
    needs_more = denied or errors.excess > 1
    return Findings(
        damage=errors.worst if errors.excess > 1 else "",
        culprits=culprits,
        is_cured=left.excess <= 1,
        alternative=_alternative(subject, yardstick, scale) if needs_more and not survey.rounded_sums else "",
    )


def blame_own_types(
    subject: Subject, yardstick: Yardstick, scale: float, findings: Findings, errors: Errors
) -> Findings:
    """Checks whether the model's own narrow types do the damage with no autocast, and searches for where they do."""
    written = subject.as_written()
    program = written.gradient_program(locate=True)._replace(widened=True)
    trials = Trials(lambda wide: program.run(scale, rounds=lambda site: not _is_denied(site, wide)), yardstick)
    own = yardstick.measure(program._replace(widened=False).run(scale))
    if own.excess <= max(1, errors.excess / 3):
        return findings
    cure = find_cure(trials, Places(Survey.of_loss(written.loss_program(), widened=True).narrowed), own)
    return Findings(damage=own.worst, culprits=cure.places, is_models_own=True)


def _is_denied(site: Site, denied: Sequence[str]) -> bool:
    return any(paths.covers(x, site.region.path) or selectors.names_line(x, site.line) for x in denied)


def _alternative(subject: Subject, yardstick: Yardstick, scale: float) -> str:
    for words, other in _other_settings(subject):
        outcome = other.gradient_program().run(scale if other.settings.needs_loss_scale else 1)
        if yardstick.measure(outcome).excess <= 1:
            return words
    return ""


def _other_settings(subject: Subject) -> Iterator[tuple[str, Subject]]:
    """Settings to try, the cheapest change first. Per tensor, float16 has bfloat16's range and three more bits."""
    settings = subject.settings
    if settings.level in ("O2", "O3"):
        yield "level='O1'", subject.changed(level="O1")
    if isinstance(settings.policy, Float8Policy):
        yield "'mixed_bfloat16'", subject.changed(policy=get_policy("mixed_bfloat16"))
    elif settings.policy.compute_dtype == jnp.bfloat16:
        other = subject.changed(policy=get_policy("mixed_float16"), scaling="per_tensor")
        yield "'mixed_float16' with scaling='per_tensor'", other
    elif settings.needs_loss_scale:
        yield "scaling='per_tensor'", subject.changed(scaling="per_tensor")
