"""Loading YAML and JSON as plain data, within limits."""

import json
import os
import re
from typing import Any

import yaml

from lossscale.config.fields import ConfigError, shown

_MAX_BYTES = 2**20
_MAX_DEPTH = 32
_MAX_MERGES = 1000  # in one mapping; PyYAML takes quadratic time over them
_MAX_DIGITS = 4300  # Python's own limit, since converting digits takes quadratic time
# Text copied from a web page has no-break spaces, and YAML does not see a key before one.
_KEY_AND_HARD_SPACE = re.compile(r"^([\w ./-]++:)\xa0", re.MULTILINE)
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep. Flatten it."

_Path = tuple[str | int, ...]  # joined only for an error, since a key may be long

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    """The safe loader, reading scalars as people mean them rather than as YAML 1.1 does."""

    def construct_integer(self, node: Any) -> Any:
        if ":" in node.value or len(node.value) > _MAX_DIGITS:  # not base 60
            return node.value
        return int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)  # nor octal

    def construct_float(self, node: Any) -> Any:
        return node.value if ":" in node.value else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_float)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"None$"), ["N"])
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)[eE][-+]?\d++$"), list("-+.0123456789")
)


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a YAML or JSON file, in UTF-8 or UTF-16. Nothing in it is evaluated or imported.

    Args:
        path: The file, which holds a whole training configuration or one section. It is read as JSON if its name
            ends in ".json", and as YAML otherwise.

    Returns:
        Its contents as plain dicts, lists and scalars. A file that is a list is returned under "Optimizer".

    Raises:
        ConfigError: If it is malformed, repeats a key, is over 1 MiB with its aliases expanded, or is nested
            over 32 deep.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "train.yaml")
        ...     _ = file.write_text("Optimizer: {name: SGD, lr: 1e-2}")
        ...     load_config(file)
        {'Optimizer': {'name': 'SGD', 'lr': 0.01}}
    """
    name = os.fspath(path)
    with open(name, "rb") as file:
        raw = file.read(_MAX_BYTES + 1)
    try:
        if len(raw) > _MAX_BYTES:
            raise ConfigError("it is larger than 1 MiB. Keep only the Optimizer and AMP sections.")
        # A stray byte is most often in a comment; in a name or a number it is refused later.
        text = raw.decode(json.detect_encoding(raw), errors="replace").rstrip("\x1a\0")
        data = _parse_json(text) if name.lower().endswith(".json") else _parse_yaml(text)
    except (ValueError, yaml.YAMLError, LookupError, AttributeError, TypeError) as error:
        # PyYAML's constructors raise the last three for a value that does not fit its tag.
        raise ConfigError(f"{name} cannot be read: {error}{_hint(raw, error)}") from error
    if isinstance(data, list):
        return {"Optimizer": data}
    if not isinstance(data, dict):
        raise ConfigError(f"{name} holds no keys and values. Write a section such as 'Optimizer: {{name: SGD, ...}}'.")
    return data


def _hint(raw: bytes, error: Exception) -> str:
    """The remedy for faults that the parser reports only as a bad character."""
    if re.search(rb"(?m)^```", raw):
        return "\nRemove the ``` lines around it."
    if isinstance(error, json.JSONDecodeError):
        return "\nJSON allows no comments and no trailing commas. If it is YAML, name it .yaml."
    return "\nIf it is YAML, indent with spaces, not tabs." if re.search(rb"(?m)^ *\t", raw) else ""


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with any repeated keys still in it."""


def _parse_json(text: str) -> Any:
    def build(value: Any, path: _Path) -> Any:
        if not isinstance(value, list):
            return value
        if len(path) >= _MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        if not isinstance(value, _Pairs):
            return [build(item, (*path, index)) for index, item in enumerate(value)]
        _refuse_duplicates([key for key, _ in value], path)
        return {key: build(item, (*path, key)) for key, item in value}

    def integer(digits: str) -> int | str:
        return int(digits) if len(digits) <= _MAX_DIGITS else digits

    try:
        return build(json.loads(text, object_pairs_hook=_Pairs, parse_int=integer), ())
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None


def _parse_yaml(text: str) -> Any:
    text = _KEY_AND_HARD_SPACE.sub(r"\1 ", text)
    _check_limits(text)
    loader = _Loader(text)
    documents = []
    while loader.check_node():
        node = loader.get_node()
        _check_keys(node, ())
        documents.append(loader.construct_document(node))
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ConfigError(f"it holds {len(documents)} documents separated by '---'. Keep one.")
    return documents[0] if documents else None


def _check_limits(text: str) -> None:
    """Measures the size and depth that aliases would expand to, from the events alone."""
    anchors: dict[str, tuple[int, int]] = {}  # the size and the height of each
    open_nodes: list[list[Any]] = []  # the anchor, the total before it and the height so far of each
    total = 0
    for event in yaml.parse(text, Loader=_Loader):
        anchor, size, height = None, 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, total, 1])
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, height = open_nodes.pop()
            size = total - before
        elif isinstance(event, yaml.ScalarEvent):
            anchor, size = event.anchor, max(len(event.value), 1)
            total += size
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ConfigError(f"the alias *{event.anchor} has no finished anchor before it. Define it earlier.")
            size, height = anchors[event.anchor]
            total += size
        if anchor is not None:
            anchors[anchor] = size, height
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], height + 1)
        if len(open_nodes) + height > _MAX_DEPTH:
            raise ConfigError(_TOO_DEEP)
        if total > _MAX_BYTES:
            raise ConfigError("its aliases expand to more than 1 MiB. Use fewer.")


def _check_keys(node: Any, path: _Path) -> None:
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _check_keys(item, (*path, index))
    elif isinstance(node, yaml.MappingNode):
        pairs = [(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
        _refuse_duplicates([key for key, _ in pairs if key != "<<"], path)
        if sum(key == "<<" for key, _ in pairs) > _MAX_MERGES:
            raise ConfigError(f"{_joined((*path, '<<'))} occurs over {_MAX_MERGES} times. Merge a list: <<: [*a, *b].")
        for key, value in pairs:
            _check_keys(value, (*path, key))


def _refuse_duplicates(keys: list[str], path: _Path) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ConfigError(f"{_joined((*path, key))} is a duplicate key. Keep one.")
        seen.add(key)


def _joined(path: _Path) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{shown(part)}" for part in path).lstrip(".")
