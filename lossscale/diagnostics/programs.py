"""Tracing a user's loss function and its gradient as training would run them, without touching the model."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lossscale import gradients
from lossscale._checks import check_loss
from lossscale._nnx_graph import Carrier, clone
from lossscale.casting.marks import full_precision
from lossscale.casting.scopes import Selector
from lossscale.casting.settings import Settings
from lossscale.casting.transform import run_call
from lossscale.scalers import StaticLossScale


@dataclasses.dataclass(frozen=True)
class Subject:
    """A call of a loss function, whose first argument is the parameters, under some autocast settings."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    settings: Settings

    def denying(self, deny: list[Selector]) -> "Subject":
        lists = dataclasses.replace(self.settings.lists, deny=tuple(deny))
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, lists=lists))

    def loss_program(self, *, quiet: bool = True) -> Any:
        return jax.make_jaxpr(lambda: self._loss(*self.args, quiet=quiet))()

    def gradient_program(self) -> Any:
        """From the loss scale to the gradients."""

        def gradient(scale: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(gradients.grad(self._loss, StaticLossScale(scale))(*clone(self.args)))

        return jax.make_jaxpr(gradient)(np.float32(1))

    def _loss(self, *args: Any, quiet: bool = True) -> jax.Array:
        fn, copies, _, _ = Carrier(self.fn, args, {}).lend(with_same_refs=False)
        with contextlib.nullcontext() if self.settings.narrows else full_precision():
            value = run_call(fn, copies, {}, self.settings, locate=True, quiet=quiet)
        loss = value[0] if isinstance(value, tuple | list) and len(value) == 2 else value
        check_loss(loss)
        return loss
