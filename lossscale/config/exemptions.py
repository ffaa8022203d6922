"""The words of `no_weight_decay_name`, and the parameters that they name."""

from collections.abc import Sequence
from typing import Any

from lossscale._jax.frames import warn
from lossscale._util.checks import nearest
from lossscale.config import fields


def read_words(value: Any, path: str) -> list[str]:
    """The distinct words. Commas separate them inside the items of a list too."""
    parts = (part.strip() for word in fields.words(value, path) for part in word.split(","))
    return list(dict.fromkeys(part for part in parts if part))


def dotted(path: str) -> str:
    """A parameter's path as Paddle spells it. The leading dot lets ".bias" name a bias at the top of the tree."""
    return "." + path.casefold().replace("/", ".")


def occurs(word: str, path: str) -> bool:
    return word.casefold().replace("/", ".") in dotted(path)


def warn_of_unmatched(words: Sequence[str], names: Sequence[str], path: str) -> None:
    unmatched = [fields.shown(word) for word in words if not any(occurs(word, name) for name in names)]
    if unmatched:
        hint = nearest(unmatched[0], {part for name in names for part in name.split("/")})
        warn(
            f"{path}.no_weight_decay_name: no parameter's path contains {fields.some(list(map(repr, unmatched)))}, "
            f"so that exempts nothing from decay.{hint} Correct or remove it: a word is a plain part of a path, "
            f"with no wildcards. The paths are {fields.some(names)}."
        )
