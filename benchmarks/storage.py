"""The ways to store weights and optimizer state, and what their guarded update costs when compiled for an H100."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import lossscale as ls
from benchmarks import models, roofline
from benchmarks.guards import OPTIMIZERS

HEADER = ["", "Kernels", "Temporary bytes a parameter", "Modelled ms", "Ratio"]


class Storage(NamedTuple):
    """The dtype of the weights and their gradients, the wrapper that updates them, and the dtype of narrow state."""

    weights: Any
    wrapper: Any = None
    state: Any = None

    def optimizer(self, inner):
        inner = ls.with_narrow_state(inner, self.state) if self.state else inner
        return ls.with_loss_scale(self.wrapper(inner) if self.wrapper else inner, None)

    def cast(self, params):
        return optax.tree.cast(params, self.weights)


STORAGES = {
    "float32": Storage(jnp.float32),
    "master weights": Storage(jnp.bfloat16, ls.with_master_weights),
    "to nearest": Storage(jnp.bfloat16),
    "stochastic": Storage(jnp.bfloat16, ls.with_stochastic_rounding),
    "stochastic, bfloat16 state": Storage(jnp.bfloat16, ls.with_stochastic_rounding, jnp.bfloat16),
    "stochastic, int8 state": Storage(jnp.bfloat16, ls.with_stochastic_rounding, jnp.int8),
}
LEAN = ["stochastic, bfloat16 state", "stochastic, int8 state"]


def count(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def compile_updates(compile_fn, tree_name="150 leaves, 250 M"):
    """The title and rows of a table for each optimizer. `compile_fn` takes a function, its arguments and options."""
    for label, inner in OPTIMIZERS.items():
        rows, baseline = [], None
        for name in ("float32", *LEAN):
            tx, params = (
                STORAGES[name].optimizer(inner),
                jax.eval_shape(STORAGES[name].cast, models.tree_shapes(tree_name)),
            )

            def update(run, grads, tx=tx):
                return ls.apply_gradients(tx, grads, run[1], run[0])

            compiled = compile_fn(update, (params, jax.eval_shape(tx.init, params)), params, donate_argnums=0)
            kernels = roofline.kernels(compiled.as_text())
            milliseconds = 1e3 * sum(kernel.seconds for kernel in kernels)
            baseline = baseline or milliseconds
            temporary = compiled.memory_analysis().temp_size_in_bytes / count(params)
            rows.append(
                [name, len(kernels), f"{temporary:.3f}", f"{milliseconds:.2f}", f"{milliseconds / baseline:.3f}"]
            )
        yield f"guarded {label} update by storage, {tree_name}", rows
