"""Reading a section's keys and values as people write them, with errors that give the key's path."""

import inspect
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from lossscale._checks import describe, is_real_scalar, nearest

Parser = Callable[[Any, str], Any]  # takes the value and its path

REQUIRED = object()

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class ConfigError(ValueError):
    """A configuration that cannot be used. The message starts with where the fault is."""


class Field(NamedTuple):
    parse: Parser
    default: Any = REQUIRED


IGNORED = Field(lambda value, path: None, None)


def _clean(text: str) -> str:
    """Undoes what word processors do to spaces, quotes and minus signs."""
    quotes = "\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().strip(quotes)


def fold(name: Any) -> str:
    return _clean(str(name)).casefold()


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, str) and fold(value) in ("", "none", "null", "~"))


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
    known = set(map(str.casefold, schema))
    for key, value in as_mapping(section, path).items():
        if fold(key) not in known:
            split_number = value is None and _NUMBER.fullmatch(str(key))
            hint = " Is it the end of a number with a decimal comma?" if split_number else nearest(str(key), schema)
            raise ConfigError(f"{path}.{key}: unknown key.{hint} The valid keys are {sorted(schema)}.")
    values = {}
    for key, field in schema.items():
        value = lookup(section, key, path)
        if value is None and field.default is REQUIRED:
            raise ConfigError(f"{path}.{key}: this key is required. Add it.")
        values[key] = field.default if value is None else field.parse(value, f"{path}.{key}")
    return values


def number(minimum: float = 0, maximum: float = 1e38, *, above: bool = False, below: bool = False) -> Parser:
    """A number within bounds, which `above` and `below` make strict."""

    def parse(value: Any, path: str) -> float:
        found = _loose(value)
        if isinstance(found, str) and re.fullmatch(r"[-+]?[\d.]*,\d[\d,.eE+-]*", found.strip()):
            raise ConfigError(f"{path}: {value!r} has a comma. Use a decimal point and no thousands separator.")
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


def switch(value: Any, path: str) -> bool:
    if not isinstance(value, str | int) or fold(value) not in _SWITCHES:
        raise ConfigError(f"{path}: expected true or false, got {describe(value)}.")
    return _SWITCHES[fold(value)]


def text(value: Any, path: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{path}: expected text, got {describe(value)}. Put it in quotes.")
    return _clean(value)


def words(value: Any, path: str) -> list[str]:
    """Words separated by spaces, or a list of them."""
    return text(value, path).split() if isinstance(value, str) else listing(text)(value, path)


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
