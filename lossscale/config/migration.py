"""Carrying a saved optimizer state over to an optimizer whose scopes, scaler or storage differ."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from lossscale._util.trees import PyTree, path_name
from lossscale._util.types import State
from lossscale.master_weights import MasterWeightsState
from lossscale.narrow_state import NarrowState
from lossscale.scalers import DynamicLossScale, NoOpLossScale, StaticLossScale
from lossscale.stochastic_rounding import StochasticRoundingState

_STORAGE_WRAPPERS = (MasterWeightsState, StochasticRoundingState, NarrowState)
# A scope's label, and the way from there through wrappers and chains to a field such as Adam's `mu`.
_PLACE_IN_SCOPE = re.compile(r"(?<=inner_states/)scope_\d+/(?:inner_state/|\d+/)*")


def migrate_state(saved: object, fresh: State) -> State:
    """`fresh`, filled with what `saved` holds, to carry a run over to an optimizer that is built differently.

    Counters and the state of parameters that stay in their scope are kept exactly. A parameter that moves to another
    scope takes its state along if both optimizers keep the same kind, such as Adam's moments. Anything that `saved`
    lacks keeps its value in `fresh`, and so does a scaler of another kind.

    Either state may have `with_master_weights`, `with_stochastic_rounding` or `with_narrow_state` where the other does
    not. Each leaf is stored as `fresh` stores it, which for narrow state means one more rounding.

    Args:
        saved: The restored state of the optimizer that wrote the checkpoint.
        fresh: The result of the new optimizer's `init` on the restored parameters. Both states, or neither, must
            be those of `with_loss_scale`.

    Returns:
        A state for the new optimizer.

    Raises:
        ValueError: If the two have no field in common, or a field's shape differs.

    Examples:
        >>> from lossscale.config import build_optimizer
        >>> config = [{"Momentum": {"scope": "fc[1]", "lr": 1}}, {"Momentum": {"lr": 0.5}}]
        >>> params = {"fc1": jnp.ones(()), "fc10": jnp.ones(()), "head": jnp.ones(())}
        >>> old, _ = build_optimizer(config, 1, 10, whole_names=False)  # "fc10" is in the first scope
        >>> _, saved = old.update(params, old.init(params))
        >>> new, _ = build_optimizer(config, 1, 10)
        >>> updates, _ = new.update(params, migrate_state(saved, new.init(params)))
        >>> round(float(updates["fc10"]), 2)  # the second scope's rate, with the momentum that it had
        -0.95
    """
    by_path = _fields(saved)
    in_any_scope = {_PLACE_IN_SCOPE.sub("", path): leaf for path, leaf in by_path.items()}
    wanted = list(_fields(fresh))
    if wanted and by_path.keys().isdisjoint(wanted):
        raise ValueError(
            f"saved has none of the fields of fresh, such as {wanted[0]!r}. Restore the checkpoint into the state of "
            "the optimizer that wrote it, and give both optimizers the same wrappers."
        )

    def carry_over(path: str, initial: Any) -> Any:
        leaf = by_path.get(path, in_any_scope.get(_PLACE_IN_SCOPE.sub("", path), initial))
        if _is_scaler(initial):  # its settings are static, and stay those of `fresh`
            is_same_kind = type(leaf) is type(initial)
            return jax.tree.unflatten(jax.tree.structure(initial), jax.tree.leaves(leaf)) if is_same_kind else initial
        if jnp.shape(leaf) != jnp.shape(initial):
            raise ValueError(
                f"{path} has the shape {jnp.shape(leaf)} in saved and {jnp.shape(initial)} in fresh. "
                "Make both states from the same parameters."
            )
        return leaf

    return _map_fields(carry_over, fresh, store=True)


def _fields(state: PyTree) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _map_fields(found.setdefault, state, store=False)
    return found


def _map_fields(fn: Callable[[str, Any], Any], state: PyTree, *, store: bool, above: KeyPath = ()) -> PyTree:
    """Maps `fn` over the path and value of each leaf or scaler, as if the storage wrappers were not there.

    `fn` sees narrow state in float32. Its results are narrowed again if `store`.
    """

    def visit(key_path: KeyPath, node: Any) -> Any:
        path = (*above, *key_path)
        if not isinstance(node, _STORAGE_WRAPPERS):
            return fn(path_name(path), node)
        inner_state = node.widened() if isinstance(node, NarrowState) else node.inner_state
        inner_state = _map_fields(fn, inner_state, store=store, above=path)
        own = node._fields[0]  # the master copy, or the step that selects the noise
        changes = _map_fields(fn, {own: node[0]}, store=store, above=path)
        return node._replace(**changes, inner_state=inner_state) if store else None

    return jax.tree.map_with_path(visit, state, is_leaf=lambda x: _is_scaler(x) or isinstance(x, _STORAGE_WRAPPERS))


def _is_scaler(node: object) -> bool:
    return isinstance(node, DynamicLossScale | StaticLossScale | NoOpLossScale)
