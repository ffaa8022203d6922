"""Ways to guard an optimizer step, each as its own documentation recommends.

A guard's state is kept apart from the optimizer's, so that all guards can take turns on one copy of the large arrays.
"""

import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale

import lossscale as ls
from benchmarks.peers import optional

jmp = optional("jmp")

OPTIMIZERS = {
    "AdamW": optax.adamw(1e-4),
    "clipping + AdamW": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4)),
}


class NoGuard:
    name = "no guard"

    def __init__(self, inner):
        self.inner = inner

    def init(self, params):
        return ()

    def update(self, run, grads):
        """The next `(params, optimizer state, guard state)`, given true gradients."""
        params, opt_state, guard = run
        updates, opt_state = self.inner.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, guard

    def train(self, run, loss_fn):
        return self.update(run, jax.grad(loss_fn)(run[0]))


class Wrapper(NoGuard):
    """A guard that wraps the optimizer and keeps its state in `inner_state`."""

    def init(self, params):
        return self.tx.init(params)._replace(inner_state=None)

    def apply(self, grads, state, params):
        updates, state = self.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def update(self, run, grads):
        params, opt_state, guard = run
        params, state = self.apply(grads, guard._replace(inner_state=opt_state), params)
        return params, state.inner_state, state._replace(inner_state=None)


class LossScaleUpdate(Wrapper):
    name = "lossscale tx.update"

    def __init__(self, inner):
        self.tx = ls.with_loss_scale(inner)

    def train(self, run, loss_fn):
        return self.update(run, ls.grad(loss_fn, run[2])(run[0]))


class LossScaleInPlace(LossScaleUpdate):
    name = "lossscale apply_gradients"

    def apply(self, grads, state, params):
        return ls.apply_gradients(self.tx, grads, state, params)


class LossScaleSpikes(LossScaleInPlace):
    name = "lossscale apply_gradients with spikes"

    def __init__(self, inner):
        self.tx = ls.with_loss_scale(inner, spikes=ls.SpikeRule())


class ApplyIfFinite(Wrapper):
    """It has no scaler, so a train step uses a fixed scale."""

    name = "optax.apply_if_finite"

    def __init__(self, inner):
        self.tx = optax.apply_if_finite(inner, max_consecutive_errors=50)

    def train(self, run, loss_fn):
        scaled = jax.grad(lambda params: loss_fn(params) * 2.0**15)(run[0])
        return self.update(run, optax.tree.scale(2.0**-15, scaled))


class Jmp(NoGuard):
    """Its scaler cannot be an argument of `jit(...).lower`, so the state is the scaler's two arrays."""

    name = "jmp"

    def init(self, params):
        return jnp.float32(2**15), jnp.int32(0)

    def update(self, run, grads):
        finite = jmp.all_finite(grads)
        scaler = jmp.DynamicLossScale(*run[2]).adjust(finite)
        stepped = super().update(run, grads)[:2]
        return *jmp.select_tree(finite, stepped, run[:2]), (scaler.loss_scale, scaler.counter)

    def train(self, run, loss_fn):
        scaler = jmp.DynamicLossScale(*run[2])
        return self.update(run, scaler.unscale(jax.grad(lambda params: scaler.scale(loss_fn(params)))(run[0])))


class FlaxDynamicScale(NoGuard):
    """Its check cannot be called apart from its gradient, so `update` includes its unscaling."""

    name = "Flax DynamicScale"

    def init(self, params):
        return DynamicScale(scale=jnp.float32(2**15), fin_steps=jnp.int32(0))

    def update(self, run, grads):
        loss_fn = jax.custom_vjp(lambda params: jnp.float32(0))
        loss_fn.defvjp(lambda params: (jnp.float32(0), None), lambda *_: (grads,))
        return self.train(run, loss_fn)

    def train(self, run, loss_fn):
        scaler, finite, _, grads = run[2].value_and_grad(loss_fn)(run[0])
        stepped = NoGuard.update(self, run, grads)[:2]
        return *jax.tree.map(lambda new, old: jnp.where(finite, new, old), stepped, run[:2]), scaler


def guards(inner, peers=True):
    ours = (NoGuard, LossScaleInPlace, LossScaleUpdate, LossScaleSpikes)
    theirs = (*([Jmp] if jmp else []), FlaxDynamicScale, ApplyIfFinite) if peers else ()
    return [kind(inner) for kind in (*ours, *theirs)]


CHECKS = {
    "only reading (a sum)": lambda tree: sum(leaf.sum() for leaf in tree),
    "lossscale": ls.all_finite,
    **({"jmp": jmp.all_finite} if jmp else {}),
}
