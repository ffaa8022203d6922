"""How the samples in this folder were written, with lossscale 0.1 installed. They are never written again."""

import pickle
from pathlib import Path

import jax.numpy as jnp
from flax import serialization

import lossscale as ls

FOLDER = Path(__file__).parent
EPOCHS, STEPS_PER_EPOCH, STEPS = 4, 2, 3


def parameters():
    """They serve as the gradients too, so that each parameter's state differs."""
    return {"blocks": {str(index): jnp.full(2, index + 1.0) for index in range(12)}, "head": jnp.ones(2)}


if __name__ == "__main__":
    assert not hasattr(ls.config, "migrate_state"), "this is not version 0.1"
    for name in ("unchanged", "regrouped"):
        config = ls.config.load_config(FOLDER / f"{name}.yaml")
        inner, _ = ls.config.build_optimizer(config, EPOCHS, STEPS_PER_EPOCH)
        tx = ls.config.build_mixed_precision(config).wrap_optimizer(inner)
        state = tx.init(parameters())
        for _ in range(STEPS):
            _, state = tx.update(parameters(), state, parameters(), metric=1.0)
        (FOLDER / f"{name}.msgpack").write_bytes(serialization.to_bytes(state))
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(state))
