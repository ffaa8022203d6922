"""The jmp and Flax rows of docs/migration.md, against those libraries."""

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest
from flax.training.dynamic_scale import DynamicScale

import lossscale as ls
from tests.helpers import assert_same_bits, normal

FLAGS = np.random.default_rng(0).random(120) < np.repeat([0.95, 0.2, 0.9], 40)


def test_jmp_dynamic_loss_scale():
    theirs = jmp.DynamicLossScale(jnp.float32(64), period=3, factor=4, min_loss_scale=jnp.float32(2))
    ours = ls.dynamic(64, growth_interval=3, growth_factor=4, backoff_factor=1 / 4, min_scale=2, max_scale=2.0**126)
    for finite in FLAGS:
        theirs, ours = theirs.adjust(jnp.array(finite)), ours.adjust(finite)
        assert ours.loss_scale == theirs.loss_scale


@pytest.mark.parametrize(("theirs", "ours"), [(jmp.StaticLossScale(8), 8), (jmp.NoOpLossScale(), None)])
def test_jmp_fixed_scales(theirs, ours):
    x, ours = normal(0, 3), ls.as_scaler(ours)
    assert_same_bits((ours.scale(x), ours.unscale(x)), (theirs.scale(x), theirs.unscale(x)))


@pytest.mark.parametrize("text", ["params=float32,compute=float16,output=float32", "p=f32,c=bf16", "c=half", "float16"])
def test_jmp_policies(text):
    tree = {"w": normal(0, 3), "step": jnp.array(1)}
    for cast in ("cast_to_param", "cast_to_compute", "cast_to_output"):
        assert_same_bits(getattr(ls.get_policy(text), cast)(tree), getattr(jmp.get_policy(text), cast)(tree))


def test_jmp_policy_helpers():
    theirs = jmp.get_policy("c=bf16").with_output_dtype(jnp.float32)
    assert ls.get_policy("c=bf16").with_output_dtype(jnp.float32) == ls.get_policy(str(theirs))
    assert ls.get_policy("half").compute_dtype == jmp.half_dtype()
    tree = {"w": normal(0, 3), "narrow": jnp.ones(1, jnp.bfloat16), "step": jnp.array(1)}
    assert_same_bits(ls.get_policy("half").cast_to_compute(tree), jmp.cast_to_half(tree))
    assert_same_bits(ls.get_policy("full").cast_to_compute(tree), jmp.cast_to_full(tree))


def test_flax_dynamic_scale_grows_one_step_later():
    def loss_fn(w, finite):
        return jnp.sum(w**2) * jnp.where(finite, 1, jnp.inf)

    @jax.jit
    def step(theirs, ours, finite):
        theirs, _, *expected = theirs.value_and_grad(loss_fn)(normal(0, 3), finite)
        actual = ls.value_and_grad(loss_fn, ours)(normal(0, 3), finite)
        return theirs, ours.adjust(ls.all_finite(actual[1])), list(actual), expected

    theirs = DynamicScale(growth_interval=3, scale=64.0, minimum_scale=0.5)
    ours = ls.dynamic(64, growth_interval=4, min_scale=0.5, max_scale=2.0**126)
    for finite in FLAGS:
        theirs, ours, actual, expected = step(theirs, ours, finite)
        assert ours.loss_scale == theirs.scale
        assert_same_bits(actual, expected)
