"""What brings a run within tolerance of float32: another scale, a deny list or other settings. Each is run."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from lossscale._util import paths
from lossscale.casting import selectors
from lossscale.casting.policy import Float8Policy, get_policy
from lossscale.diagnostics.comparison import Errors, Yardstick
from lossscale.diagnostics.culprits import Places, Trials, find_cure
from lossscale.diagnostics.programs import Subject
from lossscale.diagnostics.replay import Site
from lossscale.diagnostics.survey import Survey


@dataclasses.dataclass(frozen=True)
class Findings:
    """What is left once the forward pass is finite and the scale is the suggested one.

    Attributes:
        damage: The largest error in words, if it is beyond tolerance.
        culprits: The places to deny.
        is_cured: With those denied, the run is within tolerance.
        alternative: Other settings that are within tolerance with no place denied.
    """

    damage: str = ""
    culprits: Sequence[str] = ()
    is_cured: bool = False
    alternative: str = ""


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
    trials = Trials(subject.denying(denied), yardstick, scale)
    culprits, left = list[str](), errors
    # Whoever gives a tolerance accepts any error within it.
    if errors.excess > 1 or (survey.rounded_sums and yardstick.tolerance.is_default):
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


def _is_denied(site: Site, denied: Sequence[str]) -> bool:
    return any(paths.covers(x, site.region.path) or selectors.names_line(x, site.line) for x in denied)


def _alternative(subject: Subject, yardstick: Yardstick, scale: float) -> str:
    for words, other in _other_settings(subject):
        outcome = other.gradient_program().run(scale if other.settings.needs_loss_scale else 1)
        if yardstick.measure(outcome).excess <= 1:
            return words
    return ""


def _other_settings(subject: Subject) -> Iterator[tuple[str, Subject]]:
    """The cheapest change first. Float16 has three more bits than bfloat16, and per tensor it has the range too."""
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
