import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import lossscale as ls
from tests.helpers import assert_same_bits, normal, operand_dtypes

pytestmark = pytest.mark.sampled(1)


class Head(eqx.nn.Linear):
    pass


def make_model():
    keys = jax.random.split(jax.random.key(0), 2)
    layers = [eqx.nn.Linear(4, 8, key=keys[0]), eqx.nn.LayerNorm(8), eqx.nn.Lambda(jax.nn.relu)]
    return eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.5, inference=True), Head(8, 2, key=keys[1])])


def loss_fn(model, x):
    return jnp.mean(jax.vmap(model)(x) ** 2)


def test_gradients_equal_equinoxs():
    args = make_model(), normal(0, 8, 4)
    assert_same_bits(ls.value_and_grad(loss_fn, ls.dynamic())(*args), eqx.filter_value_and_grad(loss_fn)(*args))


def equinox_step(tx, grads, state, model):
    updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state


@pytest.mark.parametrize("apply", [equinox_step, ls.apply_gradients])
@pytest.mark.parametrize("compile_", [eqx.filter_jit, lambda step: step], ids=["jit", "eager"])
def test_trains_and_skips(apply, compile_):
    model, x = make_model(), normal(0, 8, 4)
    tx = ls.with_loss_scale(optax.adamw(0.01))
    state = tx.init(eqx.filter(model, eqx.is_array))

    @compile_
    def step(model, state, x):
        return apply(tx, ls.grad(ls.autocast(loss_fn), state)(model, x), state, model)

    trained, state = step(model, state, x)
    assert loss_fn(trained, x) < loss_fn(model, x)
    assert eqx.tree_equal(step(trained, state, x * jnp.inf)[0], trained, typematch=True)


@pytest.mark.parametrize("deny", [Head, "layers/4"])
def test_deny(deny):
    assert operand_dtypes(ls.autocast(loss_fn, deny=deny), make_model(), normal(0, 8, 4)) == ["float16", "float32"]
