"""An `Optimizer` section as one transformation, with each parameter given to the optimizer of its scope."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import optax

from lossscale._jax import frames
from lossscale._util import nnx_graph, paths
from lossscale._util.checks import nearest, switch_setting
from lossscale._util.trees import PyTree, map_named, named_leaves, path_name
from lossscale.config import exemptions, fields, strays
from lossscale.config.fields import ConfigError
from lossscale.config.optimizers import Entry, read_optimizer
from lossscale.config.schedules import Factories, Run
from lossscale.config.scopes import Scopes, is_all

Names = tuple[str, ...]  # the path of each parameter
Assign = Callable[[Names], dict[str, int]]  # gives the index of each claimed parameter's optimizer

_FROZEN = "frozen"


def build_optimizer(
    config: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    epochs: int,
    steps_per_epoch: int,
    params: PyTree = None,
    *,
    scopes: Mapping[str, str | Iterable[str]] | None = None,
    optimizers: Factories | None = None,
    schedules: Factories | None = None,
    whole_names: bool = True,
) -> tuple[optax.GradientTransformationExtraArgs, dict[str, optax.Schedule]]:
    """One transformation over all parameters, and each scope's schedule.

    Args:
        config: An `Optimizer` section in dict or list form, or a whole file that has one. It is not changed.
        epochs: The length of the run.
        steps_per_epoch: Optimizer steps in an epoch.
        params: The parameters, or an NNX module, whose class names can then be scopes. Without them, scopes
            and the words of `no_weight_decay_name` are checked at `init`.
        scopes: The path, regular expression or list of those that a scope's name stands for.
        optimizers: Your own optimizers by name, such as `{"Lion": optax.lion}`. Each is called with
            `learning_rate=` and its own keys.
        schedules: Your own schedules by name, as for `build_schedule`.
        whole_names: Whether a regular expression in a scope matches whole layer names where it can. False matches
            the start of a path, as version 0.1 did, and so opens that version's checkpoints unchanged.

    Returns:
        The optax transformation, and a dict from each scope to its learning-rate schedule.

    Raises:
        ConfigError: If a key is unknown or missing, a value cannot be used, a scope matches no parameter, or two
            scopes overlap.

    Examples:
        >>> config = [{"SGD": {"scope": "head", "lr": 1.0}}, {"SGD": {"lr": 0.25}}]
        >>> tx, rates = build_optimizer(config, epochs=1, steps_per_epoch=10)
        >>> params = {"backbone": jax.numpy.ones(()), "head": jax.numpy.ones(())}
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> float(updates["backbone"]), float(updates["head"]), list(rates)
        (-0.25, -1.0, ['head', 'all'])
    """
    run = Run.of(epochs, steps_per_epoch)
    sections = list(_sections(config))
    entries = [read_optimizer(*found, run, optimizers or {}, schedules or {}) for found in sections]
    strays.warn_of_optimizer_keys(config, [section for _, section, _ in sections])
    by_scope: dict[str, optax.Schedule] = {}
    for entry in entries:
        scope = "all" if is_all(entry) else entry.scope
        if scope in by_scope:
            raise ConfigError(f"{entry.path}.scope: two optimizers have the scope {scope!r}. Give each its own.")
        by_scope[scope] = entry.schedule
    parameter_paths, classes = _survey(params)
    # Every eager update asks again for the same names.
    assign = functools.cache(Scopes(entries, scopes or {}, classes, switch_setting("whole_names", whole_names)).assign)
    has_scopes = list(by_scope) != ["all"]

    def check(names: Names) -> None:
        if has_scopes:
            _warn_of_frozen(names, assign(names))
        for entry in entries:
            exemptions.warn_of_unmatched(entry.exempt_words, names, entry.path)

    tx = _partition(entries, assign) if has_scopes else entries[0].tx
    if params is None:
        return _checking_at_init(tx, check), by_scope
    check(parameter_paths)
    return tx, by_scope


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


def _partition(entries: Sequence[Entry], assign: Assign) -> optax.GradientTransformationExtraArgs:
    def label_tree(tree: PyTree) -> PyTree:
        names = _names(tree)
        owners = assign(names) if names else {}
        return map_named(lambda name, _: _label(owners[name]) if name in owners else _FROZEN, tree)

    transforms = {_label(index): entry.tx for index, entry in enumerate(entries)}
    return optax.partition({_FROZEN: optax.set_to_zero(), **transforms}, label_tree)


def _label(index: int) -> str:
    # Numbered labels keep regular expressions out of the keys of a checkpoint.
    return f"scope_{index}"


def _warn_of_frozen(names: Sequence[str], owners: Mapping[str, int]) -> None:
    frozen = [name for name in names if name not in owners]
    if frozen:
        frames.warn(
            f"These parameters are in no scope and are frozen: {fields.some(frozen)}. "
            "To train them, add an optimizer with scope: all."
        )


def _checking_at_init(
    tx: optax.GradientTransformationExtraArgs, check: Callable[[Names], None]
) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> optax.OptState:
        if names := _names(params):  # optax.tree.map_params calls init with a placeholder that has no leaves
            check(names)
        return tx.init(params)

    return optax.GradientTransformationExtraArgs(init, tx.update)


def _names(tree: PyTree) -> Names:
    return tuple(name for name, _ in named_leaves(tree))


def _survey(params: PyTree) -> tuple[Names, dict[str, list[str]]]:
    """The path of each parameter, and the paths of the NNX modules of each class."""
    names: list[str] = []
    classes: dict[str, list[str]] = {}
    for key_path, leaf in jax.tree.leaves_with_path(params, is_leaf=nnx_graph.is_node):
        root = path_name(key_path)
        if not nnx_graph.is_node(leaf):
            names.append(root)
            continue
        for path, node in nnx_graph.walk(leaf):
            if nnx_graph.is_parameter(node):
                names.append(paths.join(root, path))
            elif nnx_graph.is_node(node):
                classes.setdefault(type(node).__name__, []).append(paths.join(root, path))
    return tuple(names), classes
