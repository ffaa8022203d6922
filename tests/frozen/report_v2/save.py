"""Wrote the pickle beside it, with the code of commit 564b496. It is never written again."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp

import lossscale as ls

clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -1, 1),))


def overflows(w):
    with jax.named_scope("head"):
        return (w @ w).sum(), w @ w


def distorts(w):
    return clipped(w @ w).mean()


if __name__ == "__main__":
    reports = [ls.analyze(overflows, jnp.full((2, 2), 300.0)), ls.analyze(distorts, jnp.eye(2))]
    Path(__file__).with_name("reports.pickle").write_bytes(pickle.dumps([(x, str(x)) for x in reports]))
