import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import lossscale as ls
from tests.helpers import normal


def product(a, b, *, power=2):
    return jnp.sum(a * b**power), {"b": b}


@pytest.mark.parametrize("argnums", [0, 1, -1, (0, 1), (1,), [1, 0]])
def test_returns_what_jax_does(argnums):
    args = normal(0, 3), normal(1, 3)
    for ours, theirs in ((ls.value_and_grad, jax.value_and_grad), (ls.grad, jax.grad)):
        expected = theirs(product, argnums, has_aux=True)(*args, power=3)
        chex.assert_trees_all_equal(
            ours(product, ls.dynamic(), argnums=argnums, has_aux=True)(*args, power=3), expected
        )


def test_the_reported_loss_is_never_scaled():
    assert ls.value_and_grad(lambda x: 1000 * x, ls.static(2.0**120))(jnp.float32(1))[0] == 1000


def test_scaling_rescues_a_gradient_that_float16_flushes():
    def loss(x):
        return (x.astype(jnp.float16) * 2).astype(jnp.float32) * 2.0**-27

    assert [float(jax.jit(ls.grad(loss, ls.static(scale)))(1.0)) for scale in (1, 2**15)] == [0, 2.0**-26]


def test_half_parameters_get_float32_gradients():
    gradient = ls.grad(lambda x: x.astype(jnp.float32) * 2.0**-26, ls.dynamic())(jnp.float16(1))
    assert (gradient.dtype, float(gradient)) == (jnp.float32, 2.0**-26)


def test_other_leaves_get_none():
    params = {"w": jnp.array(2.0), "count": jnp.array(3), "act": jnp.square, "rate": 0.5}
    grads = ls.grad(lambda p: p["act"](p["w"]) * p["count"] * p["rate"], ls.dynamic())(params)
    assert grads == {"w": 6, "count": None, "act": None, "rate": None}


def test_gradients_of_gradients_and_vmap():
    first = ls.grad(lambda x: x**4, ls.dynamic())
    assert jax.vmap(ls.grad(first, ls.static(8)))(jnp.array([1.0, 2.0])).tolist() == [12, 48]
    assert jax.grad(lambda x: ls.value_and_grad(jnp.square, ls.dynamic())(x)[0])(3.0) == 6


def test_complex_parameters():
    def loss(z):
        return jnp.abs(z) ** 2

    chex.assert_trees_all_close(ls.grad(loss, ls.dynamic())(jnp.array(3 + 4j)), jax.grad(loss)(3 + 4j))


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: x, {}, r"float32\[2\].*mean"),
        (lambda x: (x.sum(), x), {}, "has_aux=True"),
        (lambda x: x.argmax(), {}, "floating scalar"),
        (lambda x: None, {}, "floating scalar, got None"),
        (lambda x: x, {"has_aux": True}, r"pair \(loss, aux\)"),
        (jnp.sum, {"argnums": 1}, "1 positional"),
        (jnp.sum, {"argnums": (0, -1)}, "twice"),
        (None, {}, "fn must be a function"),
    ],
)
def test_bad_function(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ls.value_and_grad(fn, ls.dynamic(), **options)(jnp.ones(2))


def test_integers_alone_cannot_be_differentiated():
    with pytest.raises(TypeError, match="no floating-point array"):
        ls.grad(lambda x: x * 2.0, ls.dynamic())(jnp.array(1))


def test_refuses_a_state_that_unscales_itself():
    state = ls.with_loss_scale(optax.sgd(1), scaled_grads=True).init(1.0)
    with pytest.raises(ValueError, match="unscaled twice"):
        ls.value_and_grad(jnp.square, state)


@pytest.mark.parametrize(
    "run", [jax.jit, lambda step: lambda carry: jax.lax.scan(lambda x, _: (step(x), 0), carry, length=1)]
)
def test_a_stale_state_in_a_traced_step_warns_at_the_users_line(run):
    tx = ls.with_loss_scale(optax.sgd(1))
    first = tx.init(1.0)

    def step(carry):
        weight, state = carry
        return ls.apply_gradients(tx, ls.grad(jnp.sin, first)(weight), state, weight)

    with pytest.warns(UserWarning, match="will never adapt") as caught:
        run(step)((jnp.float32(1), first))
    assert caught[0].filename == __file__


def test_a_state_that_is_current_fixed_or_used_once_does_not_warn():
    state, fixed = (ls.with_loss_scale(optax.sgd(1), scaler).init(1.0) for scaler in ("dynamic", 8))
    slopes = [
        jax.jit(lambda x, state: ls.grad(jnp.sin, state)(x))(0.0, state),
        jax.jit(lambda x, _: ls.grad(jnp.sin, fixed)(x))(0.0, state),
        jax.jit(ls.grad(jnp.sin, state))(0.0),
        jax.vmap(ls.grad(jnp.sin, state))(jnp.zeros(1))[0],
    ]
    assert slopes == [1] * 4
