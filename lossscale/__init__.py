"""Loss scaling and mixed precision for JAX, Flax and optax."""
