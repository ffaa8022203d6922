"""Settings that JAX and Keras take only before their first computation."""

import os

import jax

os.environ.setdefault("MPLBACKEND", "agg")
os.environ["KERAS_BACKEND"] = "jax"
# By default XLA skips roundings where it can, which would hide half precision's errors from the tests.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_allow_excess_precision=false"
jax.config.update("jax_num_cpu_devices", 4)  # for the mesh tests
