"""Wrote the pickles beside it, with the code of commit 564b496. They are never written again."""

import pickle
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp

import lossscale as ls

SETTINGS = {
    "plain": {},
    "selectors": {"policy": "mixed_bfloat16", "level": "O2", "allow": nn.Dense, "deny": ["head", "model.py:3"]},
    "float8": {"policy": "mixed_float8", "overrides": {"head": "mixed_float16"}, "reduce_dtype": jnp.float32},
    "per_tensor": {"scaling": "per_tensor", "recompute": False, "scaler": 8},
    "disabled": {"enabled": False},
}

if __name__ == "__main__":
    bundles = {name: ls.mixed_precision(**settings) for name, settings in SETTINGS.items()}
    Path(__file__).with_name("bundles.pickle").write_bytes(pickle.dumps(bundles))
    explanation = ls.explain(lambda x: x @ x, jnp.eye(2))
    Path(__file__).with_name("explanation.pickle").write_bytes(pickle.dumps(explanation))
