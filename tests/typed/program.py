"""A user's program, which must type-check. Each line with an ignore is a mistake that the checker must see."""

from typing import NamedTuple, Self, assert_type

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import lossscale as ls


class Weights(NamedTuple):
    kernel: jax.Array


class PowerOfTwo(ls.LossScale):
    exponent: jax.Array

    @property
    def loss_scale(self) -> jax.Array:
        return jnp.exp2(self.exponent)

    def adjust(self, finite: ArrayLike) -> Self:
        return self.replace(exponent=jnp.where(finite, self.exponent, self.exponent - 1))


class Stored(ls.LossScale):
    loss_scale: jax.Array


def loss_fn(weights: Weights, x: jax.Array, *, power: int = 2) -> jax.Array:
    return jnp.mean((x @ weights.kernel) ** power)


def loss_and_size(weights: Weights, x: jax.Array) -> tuple[jax.Array, int]:
    return loss_fn(weights, x), len(x)


def train(weights: Weights, x: jax.Array) -> None:
    tx = ls.with_loss_scale(optax.MultiSteps(optax.adam(1e-3), 4), PowerOfTwo(jnp.ones(())), spikes=ls.SpikeRule())
    state = tx.init(weights)
    loss, grads = ls.value_and_grad(ls.autocast(loss_fn), state)(weights, x, power=4)
    assert_type(loss, jax.Array)
    assert_type(ls.grad(loss_and_size, state, has_aux=True)(weights, x)[1], int)
    assert_type(ls.mixed_precision().value_and_grad(loss_and_size, state, has_aux=True)(weights, x)[0][1], int)
    assert_type(ls.apply_gradients(tx, grads, state, weights, value=loss)[0], Weights)
    assert_type(ls.keep_if_skipped(state, weights, weights), Weights)
    assert_type(ls.select_tree(ls.all_finite(grads), weights, weights), Weights)
    assert_type(Stored(jnp.ones(())).unscale(weights), Weights)
    assert_type(ls.dynamic().adjust(True), ls.DynamicLossScale)
    assert_type(ls.get_policy("mixed_bfloat16").cast_to_compute(weights), Weights)
    assert_type(ls.stats(state), ls.Stats)
    assert_type(ls.analyze(loss_fn, weights, x, tolerance=0.1).gradient_error, float)
    assert_type(ls.config.build_mixed_precision({}), ls.MixedPrecision)
    assert_type(ls.linen.TrainState.create(apply_fn=None, params=weights, tx=tx), ls.linen.TrainState)
    assert_type(ls.__version__, str)
    assert issubclass(ls.nnx.Optimizer, object)


def mistakes(weights: Weights, x: jax.Array) -> None:
    ls.autocast(loss_fn)(weights)  # type: ignore[call-arg]
    ls.grad(loss_fn, ls.noop())(weights, x, power="two")  # type: ignore[arg-type]
    ls.value_and_grad(loss_fn, ls.noop())(x, x)  # type: ignore[arg-type]
    ls.auto_cast(loss_fn)  # type: ignore[attr-defined]
    ls.config.load_configs("recipe.yaml")  # type: ignore[attr-defined]
    ls.with_loss_scale(optax.sgd(1), "dinamic")  # type: ignore[arg-type]
    ls.with_loss_scale(optax.sgd)  # type: ignore[arg-type]
