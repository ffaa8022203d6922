"""Tracing a user's loss function and its gradient as training would run them, without touching the model."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lossscale import gradients
from lossscale._util.checks import check_loss
from lossscale._util.nnx_graph import Carrier, clone
from lossscale._util.trees import PyTree, is_array, named_leaves
from lossscale.casting._trace.scopes import Selector
from lossscale.casting.marks import full_precision
from lossscale.casting.settings import Settings
from lossscale.casting.transform import run_call
from lossscale.diagnostics._measure.replay import Noted, Replay
from lossscale.rollback import with_spare_states
from lossscale.scalers import StaticLossScale


class Outcome(NamedTuple):
    """What one step computes, with the gradients and the auxiliary results by path."""

    loss: Any
    aux: dict[str, Any]
    grads: dict[str, Any]


class GradientProgram(NamedTuple):
    """A traced program from the loss scale to an `Outcome`."""

    jaxpr: Any
    structure: Any

    def outcome_of(self, results: Sequence[Any]) -> Outcome:
        return self.structure.unflatten(results)

    def run(self, scale: float) -> Outcome:
        """One operation at a time, so that XLA can skip no rounding."""
        results = Replay(None, widened=False).run(self.jaxpr, [Noted(jnp.float32(scale), None)])
        return self.outcome_of([result.array for result in results])


@dataclasses.dataclass(frozen=True)
class Subject:
    """A call of a loss function, whose first argument is the parameters, under some autocast settings."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    settings: Settings

    def changed(self, **settings: Any) -> "Subject":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **settings))

    def in_float32(self) -> "Subject":
        return self.changed(enabled=False)

    def denying(self, deny: Sequence[Selector]) -> "Subject":
        """The subject with these selectors added to its deny list."""
        lists = self.settings.lists
        return self.changed(lists=dataclasses.replace(lists, deny=(*lists.deny, *deny)))

    def loss_program(self, *, quiet: bool = True) -> Any:
        return jax.make_jaxpr(lambda: self._call(self.args, locate=True, quiet=quiet)[0])()

    def gradient_program(self, *, locate: bool = False) -> GradientProgram:
        """With `locate`, every equation has its module and line."""

        def outcome(scale: jax.Array) -> Outcome:
            step = gradients.value_and_grad(
                lambda *args: self._call(args, locate=locate, quiet=True), StaticLossScale(scale), has_aux=True
            )
            (loss, aux), grads = step(*clone(self.args))
            return Outcome(loss, aux, _arrays_by_path(grads))

        jaxpr, shapes = jax.make_jaxpr(outcome, return_shape=True)(np.float32(1))
        return GradientProgram(jaxpr, jax.tree.structure(shapes))

    def _call(self, args: tuple[Any, ...], *, locate: bool, quiet: bool) -> tuple[jax.Array, dict[str, Any]]:
        fn, copies, _, _ = Carrier(self.fn, tuple(map(with_spare_states, args)), {}).lend(with_same_refs=False)
        with contextlib.nullcontext() if self.settings.narrows else full_precision():
            if locate or self.settings.narrows:
                value = run_call(fn, copies, {}, self.settings, locate=locate, quiet=quiet)
            else:
                value = fn(*copies)
        loss, aux = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
        check_loss(loss)
        return loss, _arrays_by_path(aux)


def _arrays_by_path(tree: PyTree) -> dict[str, Any]:
    """In the tree's own order, which a plain dict would lose in a transformation."""
    arrays: dict[str, Any] = collections.OrderedDict()
    for path, node in named_leaves(tree):
        for leaf in filter(is_array, jax.tree.leaves(node)):
            if not jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
                arrays[path if path not in arrays else f"{path}#{len(arrays)}"] = leaf
    return arrays
