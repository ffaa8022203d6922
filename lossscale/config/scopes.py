"""An `Optimizer` section as one transformation, with each parameter given to the optimizer of its scope."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import optax

from lossscale import _frames, _nnx_graph
from lossscale._checks import nearest
from lossscale._trees import PyTree, map_named, named_leaves, path_name
from lossscale.casting import paths
from lossscale.config import fields
from lossscale.config.fields import ConfigError
from lossscale.config.optimizers import Entry, read_optimizer
from lossscale.config.schedules import Factories, Run

_FROZEN = "frozen"


def build_optimizer(
    config: Any,
    epochs: int,
    steps_per_epoch: int,
    params: PyTree = None,
    *,
    scopes: Mapping[str, str | Iterable[str]] | None = None,
    optimizers: Factories | None = None,
    schedules: Factories | None = None,
) -> tuple[optax.GradientTransformationExtraArgs, dict[str, optax.Schedule]]:
    """One transformation over all parameters, and each scope's schedule.

    Args:
        config: An `Optimizer` section in dict or list form, or a whole file that has one. It is not changed.
        epochs: The length of the run.
        steps_per_epoch: Optimizer steps in an epoch.
        params: The parameters, or an NNX module, whose class names can then be scopes. Without them, scopes
            are checked at `init`.
        scopes: The path, regular expression or list of those that a scope's name stands for.
        optimizers: Your own optimizers by name, such as `{"Lion": optax.lion}`. Each is called with
            `learning_rate=` and its own keys.
        schedules: Your own schedules by name, as for `build_schedule`.

    Examples:
        >>> config = [{"SGD": {"scope": "head", "lr": 1.0}}, {"SGD": {"lr": 0.25}}]
        >>> tx, rates = build_optimizer(config, epochs=1, steps_per_epoch=10)
        >>> params = {"backbone": jax.numpy.ones(()), "head": jax.numpy.ones(())}
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> float(updates["backbone"]), float(updates["head"]), list(rates)
        (-0.25, -1.0, ['head', 'all'])
    """
    run = Run.of(epochs, steps_per_epoch)
    entries = [read_optimizer(*found, run, optimizers or {}, schedules or {}) for found in _sections(config)]
    by_scope: dict[str, optax.Schedule] = {}
    for entry in entries:
        scope = "all" if _is_all(entry) else entry.scope
        if scope in by_scope:
            raise ConfigError(f"{entry.path}.scope: two optimizers have the scope {scope!r}. Give each its own.")
        by_scope[scope] = entry.schedule
    if list(by_scope) == ["all"]:
        return entries[0].tx, by_scope
    return _partition(entries, params, scopes or {}), by_scope


def _sections(config: Any) -> Iterator[tuple[Any, Any, str]]:
    """The name, the keys and the path of each optimizer."""
    if fields.has_key(config, "Optimizer"):
        config = fields.lookup(config, "Optimizer", "config")
    if not isinstance(config, list | tuple):
        name = fields.lookup(fields.as_mapping(config, "Optimizer"), "name", "Optimizer")
        if name is None:
            near = [key for key in config if nearest(str(key), ["name", "Optimizer"]) and fields.fold(key) != "name"]
            hint = f" Found {near[0]!r}.{nearest(str(near[0]), ['name', 'Optimizer'])}" if near else ""
            raise ConfigError(f"Optimizer.name: this key is required, as in 'name: Momentum'.{hint}")
        yield name, config, "Optimizer"
        return
    if not config:
        raise ConfigError("Optimizer: the list is empty. Add an entry such as '- SGD: {lr: 0.1}'.")
    for index, item in enumerate(config):
        path = f"Optimizer[{index}]"
        if fields.has_key(item, "name"):
            yield fields.lookup(item, "name", path), item, path
        elif len(fields.as_mapping(item, path)) == 1:
            ((name, section),) = item.items()
            yield name, section, f"{path}.{name}"
        else:
            raise ConfigError(
                f"{path}: expected one optimizer's name with its keys indented under it, got the keys {list(item)}."
            )


def _is_all(entry: Entry) -> bool:
    return fields.fold(entry.scope) == "all"


def _partition(
    entries: Sequence[Entry], params: PyTree, aliases: Mapping[str, Any]
) -> optax.GradientTransformationExtraArgs:
    parameter_paths, classes = _survey(params)
    # Numbered labels keep regular expressions out of the keys of a checkpoint.
    labelled = {f"scope_{index}": entry for index, entry in enumerate(entries)}

    def assign(names: Sequence[str], *, warn_of_frozen: bool = False) -> dict[str, str]:
        labels = _claims(labelled, names, aliases, classes)
        frozen = [name for name in names if name not in labels]
        if frozen and warn_of_frozen:
            _frames.warn(
                f"These parameters are in no scope and are frozen: {_some(frozen)}. "
                "To train them, add an optimizer with scope: all."
            )
        return labels

    def label_tree(tree: PyTree) -> PyTree:
        names = _names(tree)
        labels = assign(names) if names else {}
        return map_named(lambda name, _: labels.get(name, _FROZEN), tree)

    transforms = {_FROZEN: optax.set_to_zero(), **{label: entry.tx for label, entry in labelled.items()}}
    tx = optax.partition(transforms, label_tree)
    if params is not None:
        assign(parameter_paths, warn_of_frozen=True)
        return tx

    def init(params: PyTree) -> optax.OptState:
        if _names(params):  # optax.tree.map_params calls init with a placeholder that has no leaves
            assign(_names(params), warn_of_frozen=True)
        return tx.init(params)

    return optax.GradientTransformationExtraArgs(init, tx.update)


def _names(tree: PyTree) -> list[str]:
    return [name for name, _ in named_leaves(tree)]


def _survey(params: PyTree) -> tuple[list[str], dict[str, list[str]]]:
    """The path of each parameter, and the paths of the NNX modules of each class."""
    names: list[str] = []
    classes: dict[str, list[str]] = {}
    for key_path, leaf in jax.tree.leaves_with_path(params, is_leaf=_nnx_graph.is_node):
        root = path_name(key_path)
        if not _nnx_graph.is_node(leaf):
            names.append(root)
            continue
        for path, node in _nnx_graph.walk(leaf):
            if _nnx_graph.is_parameter(node):
                names.append(paths.join(root, path))
            elif _nnx_graph.is_node(node):
                classes.setdefault(type(node).__name__, []).append(paths.join(root, path))
    return names, classes


def _claims(
    labelled: Mapping[str, Entry], names: Sequence[str], aliases: Mapping[str, Any], classes: Mapping[str, list[str]]
) -> dict[str, str]:
    """The label of each parameter that some scope claims."""
    owners: dict[str, str] = {}
    for label, entry in sorted(labelled.items(), key=lambda item: _is_all(item[1])):
        if _is_all(entry):
            claimed = [name for name in names if name not in owners]
        else:
            targets = paths.as_tuple(aliases.get(entry.scope, entry.scope))
            claimed = [name for target in targets for name in _matching(target, names, classes, entry)]
        if not claimed:
            known = [*sorted({above for name in names for above in paths.ancestry(name)}), *classes]
            raise ConfigError(
                f"{entry.path}.scope: {entry.scope!r} matches no parameter.{nearest(entry.scope, known)} The paths "
                f"are {_some(names)}. Map the name to a path with scopes=, or pass an NNX module as params."
            )
        shared = [name for name in claimed if name in owners]
        if shared:
            raise ConfigError(
                f"{entry.path}.scope: {entry.scope!r} and {labelled[owners[shared[0]]].scope!r} overlap: both claim "
                f"{_some(shared)}. Narrow one of them, or make it 'all', which takes what the others leave."
            )
        owners.update(dict.fromkeys(claimed, label))
    return owners


def _matching(target: Any, names: Sequence[str], classes: Mapping[str, list[str]], entry: Entry) -> list[str]:
    """The parameters under `target`, read as a path, else as a class name, else as a regular expression."""
    target = fields.text(target, f"scopes[{entry.scope!r}]")

    def spellings(name: str) -> set[str]:
        forms = (name, name.removeprefix("params/"))  # a module's path omits linen's collection
        return {*forms, *(form.replace("/", ".") for form in forms)}

    def under(roots: Iterable[str], fold: Callable[[str], str] = str) -> list[str]:
        wanted = set(map(fold, roots))
        return [
            name
            for name in names
            if "" in wanted or any(fold(form) in wanted for above in paths.ancestry(name) for form in spellings(above))
        ]

    root = target.strip("/")
    in_any_case = [path for name, members in classes.items() if name.casefold() == root.casefold() for path in members]
    found = under([root]) or under(classes.get(target, ())) or under([root], str.casefold) or under(in_any_case)
    if found or re.fullmatch(r"[\w/ -]*", target):
        return found
    try:
        pattern = re.compile(target)
    except (re.error, OverflowError) as error:
        raise ConfigError(f"{entry.path}.scope: {target!r} is no path, and no regular expression: {error}.") from error
    from_start = [name for name in names if any(map(pattern.match, spellings(name)))]
    return from_start or [name for name in names if any(map(pattern.search, spellings(name)))]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
