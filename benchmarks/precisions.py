"""The ways of computing a model that the benchmarks compare. Each maps a case to its loss function and its `init`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import qwix

import lossscale as ls
from benchmarks.architectures import CASES


def add_options(parser):
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES), help="for the autocast case")


def by_hand(dtype):
    return lambda case: (case.loss_fn(dtype=dtype), case.init)


def autocast(policy, **settings):
    return lambda case: (ls.autocast(case.loss_fn(), policy, **settings), case.init)


def of_autocast(half):
    return {
        f"hand-written {half}": by_hand(jnp.dtype(half)),
        "float32": by_hand(None),
        **{level: autocast(f"mixed_{half}", level=level) for level in ("O1", "O2")},
    }


def of_scaling():
    return {
        "hand-written bfloat16": by_hand(jnp.bfloat16),
        "float16 per tensor": autocast("mixed_float16", scaling="per_tensor"),
        **{f"float8, {level}": autocast("mixed_float8", level=level) for level in ("O1", "O2")},
        "Flax's float8 layers": flax_float8,
        "qwix": qwix_float8,
    }


def flax_float8(case):
    """The hand-written bfloat16 model, with Flax's float8 dot in each dense layer of its blocks."""
    case = case._replace(model=case.model.clone(dtype=jnp.bfloat16, dot_general_cls=nn.Fp8DirectDotGeneralOp))
    return case.loss_fn(), case.init


def qwix_float8(case):
    """The hand-written bfloat16 model, under qwix's quantized training with a scale for each tensor."""
    rule = qwix.QtRule(
        module_path=r"Block_\d+/(Dense_\d+|.*/(query|key|value|out))",
        weight_qtype=jnp.float8_e4m3fn,
        act_qtype=jnp.float8_e4m3fn,
        bwd_qtype=jnp.float8_e5m2,
        disable_channelwise_axes=True,
    )
    model = qwix.quantize_model(case.model.clone(dtype=jnp.bfloat16), qwix.QtProvider([rule]))
    return functools.partial(model.apply, mutable=["batch_stats"]), functools.partial(model.init, jax.random.key(0))


def random_batch(case):
    key, batch = jax.random.key(0), case.batch
    is_text = jnp.issubdtype(batch.dtype, jnp.integer)
    return jax.random.randint(key, batch.shape, 0, 1024) if is_text else jax.random.normal(key, batch.shape)
