"""Compile the benchmark programs for an H100 or a TPU v5e with no device, and count what the compiler made.

Nothing runs, so none of these figures is a timing. Start it through `make bench-compile`.
"""

import argparse
import collections
import os
import re

# Set before JAX loads a plug-in. Without the three TPU settings libtpu looks for a cloud metadata server.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    XLA_FLAGS="--xla_gpu_autotune_level=0",
)

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from benchmarks import models
from benchmarks.guards import CHECKS, OPTIMIZERS, guards
from benchmarks.measure import megabytes, print_table

# An H100 SXM with 80 GB, in the fields of XLA's GpuDeviceInfoProto.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
HEADER = ["", "Kernels", "Conditionals", "Copies", "Temporary memory", "Bytes accessed"]


def find_device(target):
    if target == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    config = (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }} "
        'platform_name: "CUDA" device_description_str: "H100"'
    )
    return topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1").devices[0]


def counts(device, fn, *args, **jit_options):
    """A row of figures for one program."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    compiled = jax.jit(fn, **jit_options).lower(*args).compile()
    text = compiled.as_text()
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    outside_fusions = "".join(part for part in text.split("\n\n") if part.split(" ", 1)[0] not in fused)
    operations = collections.Counter(re.findall(r" (fusion|custom-call|conditional|copy)\(", outside_fusions))
    accessed = (compiled.cost_analysis() or {}).get("bytes accessed")
    return [
        operations["fusion"] + operations["custom-call"],
        operations["conditional"],
        operations["copy"],
        megabytes(compiled.memory_analysis().temp_size_in_bytes),
        megabytes(accessed) if accessed else "not given",
    ]


def guard_rows(device, inner, params, step, data):
    rows = []
    for guard in guards(inner):
        run = params, *jax.eval_shape(lambda p, guard=guard: (inner.init(p), guard.init(p)), params)
        rows.append([guard.name, *counts(device, lambda r, d, g=guard: step(g, r, d), run, data, donate_argnums=0)])
    return rows


def compile_update(device):
    name = next(iter(models.TREES))
    tree = models.tree_shapes(name)
    yield f"finite check, {name}", [[label, *counts(device, check, tree)] for label, check in CHECKS.items()]
    for label, inner in OPTIMIZERS.items():
        yield f"{label} update, {name}", guard_rows(device, inner, tree, lambda g, *args: g.update(*args), tree)


def compile_step(device):
    for title, model, batch in models.training_cases():

        def train(guard, run, batch, model=model):
            return guard.train(run, lambda weights: model.apply(weights, batch))

        params = jax.eval_shape(model.init, jax.random.key(0), batch)
        yield f"whole float16 step, {title}", guard_rows(device, OPTIMIZERS["AdamW"], params, train, batch)


def compile_autocast(device):
    tokens = jnp.zeros((32, 256), jnp.int32)
    params = jax.eval_shape(models.Transformer(4, 512).init, jax.random.key(0), tokens)
    rows = [[name, *counts(device, jax.grad(fn), params, tokens)] for name, fn in models.precisions(4, 512).items()]
    yield "gradient of a transformer, 4 layers of width 512, 32 x 256 tokens", rows


CASES = {"update": compile_update, "step": compile_step, "autocast": compile_autocast}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["h100", "tpu"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    device = find_device(options.target)
    print(f"Compiler counts for {options.target}, jax {jax.__version__}. Nothing was run or timed.")
    for case in options.cases:
        for title, rows in CASES[case](device):
            print_table(f"{options.target}: {title}", HEADER, rows)


if __name__ == "__main__":
    main()
