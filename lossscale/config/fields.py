"""Reading a section's keys and values as people write them, with errors that give the key's path."""

import inspect
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lossscale._util import checks
from lossscale._util.checks import is_real_scalar, nearest

Parser = Callable[[Any, str], Any]  # takes the value and its path

REQUIRED = object()

# Possessive repeats (*+ and ++) never give characters back, which keeps a match linear in the length of the text.
_NUMBER = re.compile(r"[-+]?(\d[\d_]*+\.?\d*+|\.\d++)([eE][-+]?\d++)?", re.ASCII)
_NUMBER_WITH_COMMA = re.compile(r"[-+]?[\d.]*+,\d[\d,.eE+-]*+")
_WORD = re.compile(r"(?:\[[^\[\]\s]*+\]|[^\s,])++")  # a comma inside a glob's brackets separates nothing
_LONGEST_NORMALIZED = 1000  # normalizing takes quadratic time on a run of accents
_LONGEST_SHOWN = 80
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class ConfigError(ValueError):
    """A configuration that cannot be used. The message starts with where the fault is.

    Examples:
        >>> from lossscale.config import build_schedule
        >>> try:
        ...     build_schedule({"name": "Cosine"}, epochs=1, steps_per_epoch=1)
        ... except ConfigError as error:
        ...     print(error)
        lr.learning_rate: this key is required. Add it.
    """


class Field(NamedTuple):
    parse: Parser
    default: Any = REQUIRED


IGNORED = Field(lambda value, path: None, None)


def _clean(text: str) -> str:
    """Undoes what word processors do to spaces, quotes and minus signs."""
    quotes = "\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"
    if len(text) <= _LONGEST_NORMALIZED:
        text = unicodedata.normalize("NFKC", text)
    return text.replace("\N{MINUS SIGN}", "-").strip().strip(quotes)


def _is_huge(value: Any) -> bool:
    """An integer beyond any float. Printing one takes quadratic time, or raises."""
    return isinstance(value, int) and value.bit_length() > 1024


def describe(value: Any) -> str:
    return "an integer of over 300 digits" if _is_huge(value) else checks.describe(value)


def shown(name: Any) -> str:
    """A key or a word for a message, cut if it is long."""
    whole = describe(name) if _is_huge(name) else str(name)
    return whole if len(whole) <= _LONGEST_SHOWN else f"{whole[:_LONGEST_SHOWN]}..."


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def fold(name: Any) -> str:
    """A key or a scalar in the form in which it is compared. A list or a mapping equals no name."""
    if isinstance(name, list | Mapping):
        return describe(name)
    return (_clean(name) if isinstance(name, str) else shown(name)).casefold()


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, str) and fold(value) in ("", "none", "null", "~"))


def asks_nothing(value: Any) -> bool:
    """Whether a key with this value is absent, off or empty."""
    return is_absent(value) or as_switch(value) is False or (isinstance(value, list | tuple | Mapping) and not value)


def as_mapping(section: Any, path: str) -> Mapping[Any, Any]:
    if not isinstance(section, Mapping):
        raise ConfigError(f"{path}: expected keys and values, got {describe(section)}.")
    return section


def has_key(section: Any, key: str) -> bool:
    return isinstance(section, Mapping) and any(fold(name) == key.casefold() for name in section)


def lookup(section: Mapping[Any, Any], key: str, path: str) -> Any:
    """The value of `key` in any letter case, or None."""
    names = [name for name in section if fold(name) == key.casefold()]
    if len(names) > 1:
        raise ConfigError(f"{path}.{key}: duplicate key, as {names[0]!r} and {names[1]!r}. Keep one.")
    return None if not names or is_absent(section[names[0]]) else section[names[0]]


def read(section: Any, path: str, schema: Mapping[str, Field]) -> dict[str, Any]:
    """The checked value or the default of every key in `schema`. Any other key is an error."""
    by_name: dict[str, dict[Any, Any]] = {key.casefold(): {} for key in schema}
    for key, value in as_mapping(section, path).items():
        if fold(key) not in by_name:
            split_number = value is None and _NUMBER.fullmatch(shown(key))
            hint = " Is it the end of a number with a decimal comma?" if split_number else nearest(shown(key), schema)
            raise ConfigError(f"{path}.{shown(key)}: unknown key.{hint} The valid keys are {sorted(schema)}.")
        by_name[fold(key)][key] = value
    values = {}
    for key, field in schema.items():
        value = lookup(by_name[key.casefold()], key, path)
        if value is None and field.default is REQUIRED:
            raise ConfigError(f"{path}.{key}: this key is required. Add it.")
        values[key] = field.default if value is None else field.parse(value, f"{path}.{shown(key)}")
    return values


def number(minimum: float = 0, maximum: float = 1e38, *, above: bool = False, below: bool = False) -> Parser:
    """A number within bounds, which `above` and `below` make strict."""

    def parse(value: Any, path: str) -> float:
        found = _loose(value)
        if isinstance(found, str) and _NUMBER_WITH_COMMA.fullmatch(found.strip()):
            raise ConfigError(f"{path}: {describe(value)} has a comma. Use a decimal point and no thousands separator.")
        if not is_real_scalar(found):
            raise ConfigError(f"{path}: expected a number such as 0.1 or 1e-4, got {describe(value)}.")
        if not minimum <= found <= maximum or (above and found == minimum) or (below and found == maximum):
            lower = f"{'above' if above else 'at least'} {minimum:g}"
            upper = "finite" if maximum == 1e38 else f"{'below' if below else 'at most'} {maximum:g}"
            raise ConfigError(f"{path}: must be {lower} and {upper}, got {describe(value)}.")
        return float(found)

    return parse


def integer(minimum: int = 0) -> Parser:
    def parse(value: Any, path: str) -> int:
        found = number(minimum, 2**30)(value, path)
        if not found.is_integer():
            raise ConfigError(f"{path}: must be a whole number, got {describe(value)}.")
        return int(found)

    return parse


def as_switch(value: Any) -> bool | None:
    """True or False if `value` spells one of them, and otherwise None."""
    return _SWITCHES.get(fold(value)) if isinstance(value, str | int) else None


def switch(value: Any, path: str) -> bool:
    found = as_switch(value)
    if found is None:
        raise ConfigError(f"{path}: expected true or false, got {describe(value)}.")
    return found


def text(value: Any, path: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{path}: expected text, got {describe(value)}. Put it in quotes.")
    return _clean(value)


def words(value: Any, path: str) -> list[str]:
    """Words separated by spaces or commas, or a list of them."""
    return _WORD.findall(text(value, path)) if isinstance(value, str) else listing(text)(value, path)


def one_of(choices: Collection[str]) -> Parser:
    def parse(value: Any, path: str) -> str:
        by_folded = {choice.casefold(): choice for choice in choices}
        if not isinstance(value, str) or fold(value) not in by_folded:
            hint = nearest(value, choices) if isinstance(value, str) else ""
            raise ConfigError(f"{path}: unknown name {describe(value)}.{hint} The valid names are {list(choices)}.")
        return by_folded[fold(value)]

    return parse


def listing(parse_item: Parser) -> Parser:
    def parse(value: Any, path: str) -> list[Any]:
        if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
            raise ConfigError(f"{path}: expected a list such as [30, 60], got {describe(value)}.")
        return [parse_item(item, f"{path}[{index}]") for index, item in enumerate(value)]

    return parse


def schema_of(factory: Callable[..., Any], section: Mapping[Any, Any], supplied: Collection[str]) -> dict[str, Field]:
    """The keys that a user's factory takes, apart from those in `supplied`."""
    schema = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            schema.update({str(key): Field(_any_value, None) for key in section if fold(key) not in supplied})
        elif name not in supplied and parameter.kind is not parameter.VAR_POSITIONAL:
            schema[name] = Field(_any_value, REQUIRED if parameter.default is parameter.empty else parameter.default)
    return schema


def _any_value(value: Any, path: str) -> Any:
    return listing(_any_value)(value, path) if isinstance(value, list) else _loose(value)


def _loose(value: Any) -> Any:
    """A number, if `value` is text that spells one."""
    if not isinstance(value, str) or not _NUMBER.fullmatch(_clean(value)):
        return value
    found = float(_clean(value).replace("_", ""))
    return int(found) if math.isfinite(found) and _clean(value).lstrip("+-").isdigit() else found
