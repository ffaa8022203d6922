"""The search for the few places whose rounding does the damage, by running with the others in float32."""

import collections
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from lossscale._jax import primitives
from lossscale._util import paths
from lossscale.casting import selectors
from lossscale.diagnostics._measure.programs import Outcome
from lossscale.diagnostics._measure.replay import Site
from lossscale.diagnostics._measure.yardstick import Yardstick
from lossscale.diagnostics.comparison import Errors

Atom = TypeVar("Atom")

# Rounding that does damage in more separate places than this is spread over the model.
_MAX_LEADS = 5
# A culprit makes this share of the error by itself. A smaller one is found in the next round.
_SHARE_OF_BLAME = 0.25
_ROUNDS = 3
_QUIET_SECONDS = 10


class Cure(NamedTuple):
    """Places to deny, and the errors that remain with them."""

    places: list[str]
    errors: Errors


class Places:
    """The smallest parts of a program that `deny` can name: modules without narrowed children, and lines."""

    def __init__(self, sites: Iterable[Site]) -> None:
        listed = list(sites)
        self._parents = {above for site in listed for above in paths.ancestry(site.region.path)[:-1]}
        self._module_of = {self.name(site): site.region.path for site in listed}
        self.names = [name for name in self._module_of if name]
        self._matmuls = collections.Counter(self.name(site) for site in listed if site.primitive in primitives.MATMULS)

    def are_few(self, names: Sequence[str]) -> bool:
        """Whether `names` cover at most half of the places, and half of the matmuls, which one line may all hold."""
        has_few_matmuls = sum(self._matmuls[name] for name in names) <= max(2, self._matmuls.total() // 2)
        return has_few_matmuls and len(names) <= max(2, len(self.names) // 2)

    def name(self, site: Site) -> str:
        path = site.region.path
        return paths.literal(path) if path and path not in self._parents else os.path.basename(site.line)

    def all_but(self, kept: Iterable[str]) -> list[str]:
        """Selectors for every other place. Whole modules stand for their parts, since each selector slows a trace."""
        spared = set(kept)
        holders = {above for name in spared for above in paths.ancestry(self._module_of[name])}

        def widest(name: str) -> str:
            above = () if selectors.is_line(name) else paths.ancestry(self._module_of[name])
            return next((paths.literal(path) for path in above if path not in holders), name)

        return list(dict.fromkeys(widest(name) for name in self.names if name not in spared))


class Trials:
    """Measures runs with chosen places in float32, and says so on standard error once that takes long."""

    def __init__(self, run_without: Callable[[Sequence[str]], Outcome], yardstick: Yardstick) -> None:
        self._run_without, self._yardstick = run_without, yardstick
        self._started, self._known = time.monotonic(), dict[frozenset[str], Errors]()

    def run(self, deny: Sequence[str], purpose: str) -> Errors:
        key = frozenset(deny)
        if key not in self._known:
            errors = self._known[key] = self._yardstick.measure(self._run_without(deny))
            if time.monotonic() - self._started > _QUIET_SECONDS:
                print(f"analyze: run {len(self._known)}, {purpose}: {errors.worst}", file=sys.stderr, flush=True)
        return self._known[key]


def find_cure(trials: Trials, places: Places, errors: Errors, known: Sequence[str] = ()) -> Cure:
    """Extends the deny list `known` for as long as a few more places remove most of the error.

    `errors` are those of a run with the `known` places denied.
    """
    cure = Cure(list(known), errors)
    for _ in range(_ROUNDS):
        better = _next_cure(trials, places, cure) if cure.errors.excess > 1 else None
        if better is None:
            break
        cure = better
    return cure


def _next_cure(trials: Trials, places: Places, cure: Cure) -> Cure | None:
    groups = _suspects(trials, places, cure)

    def denying(chosen: Sequence[list[str]]) -> Cure:
        denied = [*cure.places, *itertools.chain(*chosen)]
        return Cure(denied, trials.run(denied, f"with {len(denied)} of {len(places.names)} places denied"))

    if not groups or not _removes_most(denying(groups).errors, cure.errors):
        return None
    goal = max(1, denying(groups).errors.excess)
    for group in list(groups):  # a place can do harm alone and still not matter among the rest
        others = [other for other in groups if other is not group]
        if others and denying(others).errors.excess <= goal:
            groups = others
    return denying(groups)


def _removes_most(after: Errors, before: Errors) -> bool:
    """Whether two thirds of the error are gone. The first layers of a sound ResNet-50 make half of its error."""
    return after.excess <= before.excess / 3


def _suspects(trials: Trials, places: Places, cure: Cure) -> list[list[str]]:
    """Small groups of places that do damage when they alone are narrowed."""
    narrowed = [name for name in places.names if name not in cure.places]
    bar = max(1, _SHARE_OF_BLAME * cure.errors.excess)

    def does_damage(names: Sequence[str]) -> bool:
        purpose = f"with {len(names)} of {len(places.names)} places narrowed"
        return trials.run(places.all_but(names), purpose).excess > bar

    # The same layer of every block is often at fault together, so the kinds of layer are searched first.
    families = collections.defaultdict(list)
    for name in narrowed:
        families[name if selectors.is_line(name) else paths.without_numbers(name)].append(name)
    groups = []
    for found in _bisect(list(families.values()), lambda some: does_damage([*itertools.chain(*some)])):
        members = [*itertools.chain(*found)]
        groups += (_bisect(members, does_damage) if len(found) == 1 else []) or [members]
    groups = list(filter(places.are_few, groups))
    return groups if places.are_few([*itertools.chain(*groups)]) else []


def _bisect(atoms: list[Atom], does_damage: Callable[[list[Atom]], bool]) -> list[list[Atom]]:
    """Halves the list repeatedly to find its smallest parts that do damage. Empty if there are too many."""
    leads, found = [atoms] if atoms else [], list[list[Atom]]()
    while leads:
        lead = leads.pop(0)
        halves = (lead[: len(lead) // 2], lead[len(lead) // 2 :]) if len(lead) > 1 else ()
        guilty = list(filter(does_damage, halves))
        leads += guilty
        found += [] if guilty else [lead]
        if len(leads) + len(found) > _MAX_LEADS:
            return []
    return found
