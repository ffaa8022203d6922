"""All that reads JAX's primitives, their parameters, stack frames and flags."""
