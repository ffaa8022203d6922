"""The ways of computing a model that the benchmarks compare. Each maps a case to its loss function and its `init`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

import lossscale as ls
from benchmarks.architectures import CASES
from benchmarks.peers import optional


def add_options(parser):
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES), help="for the autocast case")
    parser.add_argument("--contenders", nargs="+", metavar="ROW", help="only these rows; the first is the baseline")


def chosen(ways, names):
    """The ways with these names, in that order, or all of them for None."""
    if unknown := [name for name in names or () if name not in ways]:
        raise ValueError(f"This table has no row {unknown[0]!r}. Give --contenders some of {list(ways)}.")
    return {name: ways[name] for name in names or ways}


def by_hand(dtype):
    return lambda case: (case.loss_fn(dtype=dtype), case.init)


def autocast(policy, written_in=None, **settings):
    return lambda case: (ls.autocast(case.loss_fn(dtype=written_in), policy, **settings), case.init)


def of_autocast(half):
    return {
        f"{half} by hand": by_hand(jnp.dtype(half)),
        "float32": by_hand(None),
        **{level: autocast(f"mixed_{half}", level=level) for level in ("O1", "O2")},
    }


def of_formats():
    """Each scaled format. A row that names no level is at O2, which is the nearest to the hand-written model."""
    return {
        "bfloat16 by hand": by_hand(jnp.bfloat16),
        "int8": autocast("mixed_int8", level="O2"),
        "float8": autocast("mixed_float8", level="O2"),
        "float8 per row": autocast("mixed_float8", level="O2", scaling="per_row"),
        "float16 per tensor, O1": autocast("mixed_float16", scaling="per_tensor"),
        "float16 per row, O1": autocast("mixed_float16", scaling="per_row"),
    }


def of_scaling():
    """Those formats, their variants and their peers, for a `Transformer`."""
    return {
        **of_formats(),
        "int8, O1": autocast("mixed_int8"),
        "float8, O1": autocast("mixed_float8"),
        "float8, written in bfloat16": autocast("mixed_float8", jnp.bfloat16, level="O2"),
        "float8, O1, written in bfloat16": autocast("mixed_float8", jnp.bfloat16),
        "Flax's float8": flax_float8,
        **(_QWIX if optional("qwix") else {}),
    }


def flax_float8(case):
    """The hand-written bfloat16 model, with Flax's float8 dot in each dense layer of its blocks."""
    case = case._replace(model=case.model.clone(dtype=jnp.bfloat16, dot_general_cls=nn.Fp8DirectDotGeneralOp))
    return case.loss_fn(), case.init


def in_qwix(operands, gradients, per_row, case):
    """The hand-written bfloat16 model, with qwix's quantized training in each dense layer of its blocks."""
    qwix = optional("qwix")
    rule = qwix.QtRule(
        module_path=r"Block_\d+/(Dense_\d+|.*/(query|key|value|out))",
        weight_qtype=operands,
        act_qtype=operands,
        bwd_qtype=gradients,
        disable_channelwise_axes=not per_row,
    )
    model = qwix.quantize_model(case.model.clone(dtype=jnp.bfloat16), qwix.QtProvider([rule]))
    return functools.partial(model.apply, mutable=["batch_stats"]), case.init


_QWIX = {
    "qwix's float8": functools.partial(in_qwix, jnp.float8_e4m3fn, jnp.float8_e5m2, False),
    "qwix's int8": functools.partial(in_qwix, jnp.int8, jnp.int8, True),
}


def lower_gradient(case, way, place=lambda shapes: shapes):
    """The value and gradient of the case's loss, lowered. `place` may give the arguments a device."""
    loss_fn, init = way(case)
    arguments = place((jax.eval_shape(init, case.batch), case.batch))
    return jax.jit(jax.value_and_grad(loss_fn, has_aux=True)).lower(*arguments)


def random_batch(case):
    key, batch = jax.random.key(0), case.batch
    is_text = jnp.issubdtype(batch.dtype, jnp.integer)
    return jax.random.randint(key, batch.shape, 0, 1024) if is_text else jax.random.normal(key, batch.shape)


def initial_variables(case, ways, batch):
    """Each way's variables. All have the same parameters, and Flax's float8 layers have scales beside them."""
    shared = jax.jit(case.init)(batch)
    own = {name: jax.jit(way(case)[1])(batch) for name, way in ways.items() if way is flax_float8}
    return {name: {**own.get(name, {}), **shared} for name in ways}
