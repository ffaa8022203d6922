"""Four CPU devices for the mesh tests; JAX takes the setting only before its first computation."""

import os

import jax

os.environ.setdefault("MPLBACKEND", "agg")
jax.config.update("jax_num_cpu_devices", 4)
