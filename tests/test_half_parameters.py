import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lossscale as ls
from tests.helpers import assert_same_bits, both_paths, normal


def scan_steps(apply, tx, params, gradients):
    def step(carry, grads):
        return apply(tx, grads, carry[1], carry[0]), None

    return jax.lax.scan(step, (params, tx.init(params)), gradients)[0]


@both_paths
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_optimizer_state_is_float32(apply, dtype):
    params = jnp.ones(2, dtype)
    gradients = jnp.array([[0, 1e-6]] * 3)
    params, state = scan_steps(apply, ls.with_loss_scale(optax.adam(0.125)), params, gradients)
    assert (params.dtype, optax.tree.get(state, "nu").dtype) == (dtype, jnp.float32)
    np.testing.assert_allclose(params.astype(float), [1, 0.625], atol=0.01)


def test_a_chosen_moment_dtype_is_kept():
    tx = ls.with_loss_scale(optax.adam(0.1, mu_dtype=jnp.bfloat16))
    _, state = scan_steps(ls.apply_gradients, tx, jnp.ones(2, jnp.float16), jnp.ones((1, 2)))
    assert optax.tree.get(state, "mu").dtype == jnp.bfloat16


def test_apply_gradients_needs_no_promotion():
    with jax.numpy_dtype_promotion("strict"):
        tx = ls.with_loss_scale(ls.with_master_weights(optax.sgd(0.5)))
        assert scan_steps(ls.apply_gradients, tx, jnp.float16(1), jnp.ones(1))[0] == 0.5


@both_paths
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (ls.with_loss_scale, 1.0),
        (ls.with_master_weights, 0.98),
        (lambda inner: ls.with_loss_scale(ls.with_master_weights(inner)), 0.98),
        (lambda inner: ls.with_master_weights(ls.with_loss_scale(inner)), 0.98),
    ],
)
def test_small_updates_add_up_only_with_master_weights(apply, build, expected):
    weight, _ = scan_steps(apply, build(optax.sgd(1e-4)), jnp.float16(1), jnp.ones(200))
    assert weight.dtype == jnp.float16
    assert float(weight) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_the_master_copy_follows_float32_training(dtype):
    params, gradients = normal(0, 200).astype(dtype), normal(1, 50, 200)
    expected, _ = scan_steps(ls.apply_gradients, optax.adamw(1e-2), params.astype(jnp.float32), gradients)
    tx = ls.with_loss_scale(ls.with_master_weights(optax.adamw(1e-2)))
    params, state = scan_steps(ls.apply_gradients, tx, params, gradients)
    np.testing.assert_allclose(state.inner_state.master_params, expected, atol=1e-6)
    assert_same_bits(params, state.inner_state.master_params.astype(dtype))


def test_weights_loaded_after_init_are_not_reverted():
    tx = ls.with_master_weights(optax.sgd(1))
    assert ls.apply_gradients(tx, jnp.float32(1), tx.init(jnp.float16(0)), jnp.float16(5))[0] == 4


def test_master_weights_need_params():
    tx = ls.with_master_weights(optax.sgd(1))
    with pytest.raises(ValueError, match="needs params"):
        tx.update(jnp.ones(1), tx.init(jnp.ones(1)))
