"""What docs/large-models.md says of each format. The page's own code is run with the other pages'."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import lossscale as ls
from tests.helpers import FORMATS, all_equations, every_format, lowered_dots, normal, operand_dtypes, relative_error

W, HEAD, X = normal(0, 32, 48), normal(1, 48, 32), normal(2, 8, 32)
MOVED_IN = {
    "float16 per tensor": "float16",
    "float16 per row": "float32",
    "float8 per tensor": "float8_e4m3fn",
    "float8 per row": "bfloat16",
    "int8": "bfloat16",
}


def layer(w, x):
    return jnp.tanh(x @ w) @ HEAD


def equations_of(primitive, fn, *args):
    return [eqn for eqn in all_equations(jax.make_jaxpr(fn)(*args).jaxpr) if eqn.primitive.name == primitive]


@every_format
def test_the_type_in_which_a_weight_is_gathered(name):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": jax.P("d"), "out_specs": jax.P("d")}
    model = jax.shard_map(lambda w, x: layer(lax.all_gather(w, "d", tiled=True), x), **specs)
    (gather,) = lowered_dots(jax.jit(ls.autocast(model, **FORMATS[name].settings)), W, X, operation="all_gather")
    short = {"float16": "xf16>", "float32": "xf32>", "float8_e4m3fn": "xf8E4M3FN>", "bfloat16": "xbf16>"}
    assert gather.endswith(short[MOVED_IN[name]])


@every_format
def test_the_type_in_which_a_weight_enters_a_loop(name):
    def decode(w, x):
        return lax.scan(lambda x, _: (layer(w, x), None), x, length=3)[0]

    (loop,) = equations_of("scan", ls.autocast(decode, **FORMATS[name].settings), W, X)
    types = [atom.aval.dtype for atom in loop.invars if atom.aval.shape == W.shape]
    assert min(types, key=lambda dtype: dtype.itemsize) == MOVED_IN[name]


@pytest.mark.parametrize("name", ["float8 per tensor", "float8 per row"])
def test_a_float32_weights_gradient_is_float32_in_float8(name):
    gradient = jax.jit(jax.grad(lambda w, x: ls.autocast(layer, **FORMATS[name].settings)(w, x).sum()))
    (dot,) = [dot for dot in lowered_dots(gradient, W, X) if "f8E" in dot and "-> tensor<8x" not in dot]
    assert dot.endswith("xf32>")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cache_keeps_its_type_and_is_read_in_the_compute_dtype(dtype):
    def step(cache, query):
        cache = cache.at[0].set(query[0].astype(cache.dtype))
        return cache, query @ cache.T

    decode = ls.autocast(lambda cache, queries: lax.scan(step, cache, queries), "mixed_bfloat16")
    args = HEAD.astype(dtype), X.reshape(4, 2, 32)
    (loop,) = equations_of("scan", decode, *args)
    assert (loop.outvars[0].aval.dtype, operand_dtypes(decode, *args)) == (dtype, ["bfloat16"])


@every_format
def test_a_kernel_gets_bfloat16_under_every_scaled_format(name):
    model = ls.autocast(ls.half_precision(layer), **FORMATS[name].settings)
    assert operand_dtypes(model, W, X)[0] == "bfloat16"


def test_jaxs_own_attention_needs_no_mark_in_float16():
    def loss_fn(q):
        return (jax.nn.dot_product_attention(q, q, q) ** 2).sum()

    q = normal(3, 2, 5, 2, 8)
    assert operand_dtypes(ls.autocast(loss_fn), q) == ["float16"] * 2
    assert relative_error(jax.jit(jax.grad(ls.autocast(loss_fn)))(q), jax.jit(jax.grad(loss_fn))(q)) < 0.003
