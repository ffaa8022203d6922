"""An NNX `Optimizer` that updates in place."""

from typing import Any

import optax
from flax import nnx

from lossscale.optimizer import take_step

__all__ = ["Optimizer"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, with the in-place step of `lossscale.apply_gradients`. It is built the same way."""

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> optax.Updates:
        """One optimizer step; returns the updates. `step` advances even if the step is skipped.

        Keyword arguments, such as `value=loss`, go to the optax transformation.
        """
        params, grads = (nnx.as_pure(nnx.state(x, self.wrt, graph=self.graph)) for x in (model, grads))
        params, opt_state, updates = take_step(
            self.tx, grads, nnx.as_pure(self.opt_state), params, nnx.as_pure(kwargs), keep_updates=True
        )
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))
        self.step[...] += 1
        return updates
