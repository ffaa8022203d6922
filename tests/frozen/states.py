"""One run of each state type that is part of the checkpoint format.

`python -m tests.frozen.states SAMPLES FOLDER` saves them for a new format version, where SAMPLES is a function of
this file. A released folder is never written again. `v1/states.pickle` was written by the code of commit 248b098.
"""

import pickle
import sys
from pathlib import Path

import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import lossscale as ls

GRADIENTS = (1.0, jnp.inf, jnp.nan, jnp.inf, 0.5)
RECIPE = [
    {"Momentum": {"scope": "w", "lr": {"name": "ReduceOnPlateau", "learning_rate": 0.5}, "multi_precision": True}},
    {"AdamW": {"lr": {"name": "Cosine", "learning_rate": 0.5}, "weight_decay": 0.5, "clip_norm": 4}},
]


def states(gradients):
    scaler, inner = ls.dynamic(64, hysteresis=2, hysteresis_rule="since_growth"), optax.sgd(0.5, momentum=0.5)
    optimizers = {
        "dynamic": ls.with_loss_scale(inner, scaler),
        "static": ls.with_loss_scale(inner, 8),
        "noop": ls.with_loss_scale(inner, None),
        "link": optax.chain(ls.zero_on_overflow(scaler), inner),
        "master_weights": ls.with_loss_scale(ls.with_master_weights(inner), scaler),
        "config": ls.with_loss_scale(ls.config.build_optimizer(RECIPE, 4, 2)[0], scaler),
    }
    params = {"w": jnp.ones(2), "b": jnp.ones(1)}
    runs = {name: (params, tx.init(params)) for name, tx in optimizers.items()}
    linen = ls.linen.TrainState.create(apply_fn=None, params=params, tx=optimizers["dynamic"], batch_stats=params)
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = ls.nnx.Optimizer(model, optimizers["dynamic"], wrt=nnx.Param)
    for gradient in gradients:
        grads = optax.tree.full_like(params, gradient)
        runs = {x: ls.apply_gradients(optimizers[x], grads, *run[::-1], metric=2.0) for x, run in runs.items()}
        linen = linen.apply_gradients(grads=grads, batch_stats=grads)
        optimizer.update(model, optax.tree.full_like(nnx.state(model, nnx.Param), gradient))
        scaler = scaler.adjust(ls.all_finite(grads))
    return {**runs, "scaler": scaler, "linen": linen, "nnx": nnx.to_pure_dict(nnx.state(optimizer))}


def spike_states(gradients):
    """Two steps at the usual level and a spike come first."""
    tx = ls.with_loss_scale(optax.sgd(0.5, momentum=0.5), ls.dynamic(64), spikes=ls.SpikeRule(window=2))
    params = {"w": jnp.ones(2)}
    state = tx.init(params)
    for gradient in (1.0, 2.0, 1e4, *gradients) if gradients else ():
        params, state = ls.apply_gradients(tx, optax.tree.full_like(params, gradient), state, params, value=3.0)
    return {"spikes": (params, state)}


def memory_states(gradients):
    """The samples depend on the rounding noise, so they also show that a saved run goes on as it would have."""
    params = {"w": jnp.ones((67, 62), jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16)}
    pattern = {
        "w": (jnp.arange(67 * 62) % 3 - 1.0).reshape(67, 62) * 2.0 ** (jnp.arange(67)[:, None] % 3 - 3),
        "b": 0.25,
    }
    runs = {}
    for dtype in ("bfloat16", "int8"):
        inner = ls.with_stochastic_rounding(ls.with_narrow_state(optax.sgd(0.5, momentum=0.5), dtype))
        tx = ls.with_loss_scale(inner, ls.dynamic(64))
        run = params, tx.init(params)
        for gradient in gradients:
            grads = {name: jnp.full(x.shape, gradient) * pattern[name] for name, x in params.items()}
            run = ls.apply_gradients(tx, grads, *run[::-1])
        runs[dtype] = run
    return runs


def without_functions(samples):
    """A `TrainState` holds its optimizer's functions, which do not pickle."""
    return {name: x.replace(tx=None) if name == "linen" else x for name, x in samples.items()}


if __name__ == "__main__":
    samples, folder = globals()[sys.argv[1]](GRADIENTS), Path(sys.argv[2]).resolve()
    folder.mkdir()
    (folder / "states.msgpack").write_bytes(serialization.to_bytes(samples))
    (folder / "states.pickle").write_bytes(pickle.dumps(without_functions(samples)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", samples)
    (folder / "orbax" / "commit_success.txt").write_text("")  # it would name this machine's folder
