"""`half_precision`, and fused attention kernels."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import lossscale as ls
from tests.helpers import all_equations, normal, operand_dtypes, relative_error

W, X = normal(0, 128, 128) / 12, normal(1, 128, 128)


def flash_attention(q):
    flash = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention", reason="JAX 0.12 no longer has it")
    blocks = flash.BlockSizes(*[128] * 6)
    return flash.mha(*[q[None, :, None]] * 3, None, block_sizes=blocks, interpret=True)[0, :, 0]


def splash_attention(q):
    kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([splash.FullMask((128, 128))]), interpret=True)
    return kernel(*[q[None]] * 3)[0]


def model(attend, w):
    return (attend(X @ w / 8) ** 2).sum()


@pytest.mark.parametrize("attend", [flash_attention, splash_attention])
def test_a_marked_pallas_kernel_gets_half_precision_and_differentiates(attend):
    ours = jax.value_and_grad(ls.autocast(functools.partial(model, ls.half_precision(attend)), "mixed_bfloat16"))
    calls = [eqn for eqn in all_equations(jax.make_jaxpr(ours)(W).jaxpr) if eqn.primitive.name == "pallas_call"]
    assert calls
    assert all(any(operand.aval.dtype == jnp.bfloat16 for operand in call.invars) for call in calls)
    expected = jax.value_and_grad(functools.partial(model, lambda q: jax.nn.softmax(q @ q.T) @ q))(W)
    for actual, exact in zip(jax.jit(ours)(W), expected, strict=True):
        assert relative_error(actual, exact) < 0.02


@pytest.mark.parametrize(("attend", "name"), [(flash_attention, "mha_forward"), (splash_attention, "splash_mha")])
def test_an_unmarked_pallas_kernel_is_named_in_a_warning(attend, name):
    with pytest.warns(UserWarning, match=f"Pallas kernel '{name}.*half_precision") as caught:
        jax.eval_shape(ls.autocast(functools.partial(model, attend)), W)
    assert [warning.filename for warning in caught] == [__file__]
    jax.eval_shape(ls.autocast(functools.partial(model, ls.full_precision()(attend))), W)


@ls.half_precision
def kernel(x, *, pair, scale=2.0):
    assert (isinstance(scale, float), pair[1].dtype) == (True, jnp.int32)
    return {"product": x @ pair[0], "count": pair[1]}


def call_kernel(x):
    result = kernel(x, pair=(x, jnp.int32(1)), scale=3.0)
    assert (result["product"].dtype, result["count"].dtype) == (jnp.float32, jnp.int32)
    return result["product"]


shared = jax.jit(call_kernel)


class Fused(nn.Module):
    @nn.compact
    def __call__(self, x):
        return shared(x)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Fused(name="second")(Fused(name="first")(x))
        with jax.named_scope("third"):
            return call_kernel(x)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "float16 float16 float16"),
        ({"policy": "mixed_float8", "level": "O2"}, "bfloat16 bfloat16 bfloat16"),
        ({"deny": "first"}, "float32 float16 float16"),
        ({"deny": Fused}, "float32 float32 float16"),
        ({"allow": "second"}, "float32 float16 float32"),
        ({"overrides": {"second": "mixed_bfloat16"}, "deny": "third"}, "float16 bfloat16 float32"),
        ({"enabled": False}, "float32 float32 float32"),
    ],
)
def test_it_follows_the_settings_through_a_shared_jit(settings, expected):
    assert operand_dtypes(ls.autocast(Net().apply, **settings), {}, X) == expected.split()


def test_it_does_nothing_outside_autocast_or_in_full_precision():
    assert operand_dtypes(shared, X) == ["float32"]
    fn = ls.autocast(lambda x: ls.full_precision()(shared)(shared(x)))
    assert operand_dtypes(fn, X) == ["float16", "float32"]


def test_it_warns_where_a_selector_comes_too_late():
    with pytest.warns(UserWarning, match="was traced in float16"):
        jax.eval_shape(ls.autocast(jax.named_scope("outer")(shared), deny="outer"), X)
