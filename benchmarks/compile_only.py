"""Compile the benchmark programs for an H100 or a TPU v5e with no device, and count what the compiler made.

Nothing runs, so none of these figures is a timing. Start it through `make bench-compile`.
"""

import argparse
import collections
import functools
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
from jax.experimental import topologies

from benchmarks import models, precisions, roofline, storage
from benchmarks.architectures import CASES, WIDE_GPT, Stack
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


def compile_for(device, fn, *args, **jit_options):
    sharding = jax.sharding.SingleDeviceSharding(device)
    args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    return jax.jit(fn, **jit_options).lower(*args).compile()


def counts(device, fn, *args, **jit_options):
    """A row of figures for one program."""
    compiled = compile_for(device, fn, *args, **jit_options)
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


def compile_autocast(device, options):
    is_tpu = device.platform == "tpu"
    measure, ways = (tpu_cost if is_tpu else h100_cost), precisions.of_autocast("bfloat16" if is_tpu else "float16")
    for name in options.models:
        yield name, {label: measure(device, CASES[name], way) for label, way in ways.items()}


def compile_scaling(device, _):
    if device.platform != "tpu":
        ways = precisions.of_scaling()
        yield "GPT at width 4096", {label: h100_cost(device, WIDE_GPT, way) for label, way in ways.items()}


def compile_gradient(device, case, way):
    loss_fn, init = way(case)
    step = jax.value_and_grad(loss_fn, has_aux=True)
    return compile_for(device, step, jax.eval_shape(init, case.batch), case.batch)


def h100_cost(device, case, way):
    """Modelled milliseconds, temporary bytes, and the share of matmul arithmetic that has 1-byte operands."""
    compiled = compile_gradient(device, case, way)
    kernels = roofline.kernels(compiled.as_text())
    flops = collections.Counter()
    for kernel in kernels:
        flops[kernel.item_size] += kernel.flops * kernel.launches
    milliseconds = 1e3 * sum(kernel.seconds for kernel in kernels)
    return milliseconds, compiled.memory_analysis().temp_size_in_bytes, flops[1] / flops.total()


def tpu_cost(device, case, way):
    """The megabytes that XLA says are accessed, temporary bytes, and no float8."""
    compiled = compile_gradient(device, case, way)
    accessed = compiled.cost_analysis()["bytes accessed"]
    if isinstance(case.model, Stack):
        # XLA counts a loop's body once. Unrolling it twice shows what one more step costs.
        unrolled = compile_gradient(device, case._replace(model=case.model.clone(unroll=2)), way)
        accessed += (case.model.layers - 1) * (unrolled.cost_analysis()["bytes accessed"] - accessed)
    return accessed / 1e6, compiled.memory_analysis().temp_size_in_bytes, 0


def print_costs(target, title, costs):
    """Each way of computing, beside the first, which is the hand-written model."""
    base_cost, base_memory, _ = next(iter(costs.values()))
    rows = []
    for label, (cost, memory, share) in costs.items():
        memory_cells = [megabytes(memory), f"{memory / base_memory:.3f}"]
        rows.append([label, f"{cost:.2f}", f"{cost / base_cost:.3f}", *memory_cells, f"{share:.0%}"])
    header = ["", "MB accessed" if target == "tpu" else "Modelled ms", "Ratio", "Temporary memory", "Ratio", "Float8"]
    print_table(f"{target}: value and gradient of {title}", header, rows)


GUARD_CASES = {"update": compile_update, "step": compile_step}
COST_CASES = {"autocast": compile_autocast, "scaling": compile_scaling}
CASES_TO_RUN = [*GUARD_CASES, *COST_CASES, "storage"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["h100", "tpu"])
    parser.add_argument("--cases", nargs="+", choices=CASES_TO_RUN, default=CASES_TO_RUN)
    precisions.add_options(parser)
    options = parser.parse_args()
    device = find_device(options.target)
    print(f"Compiler counts for {options.target}, jax {jax.__version__}. Nothing was run or timed.")
    for case in options.cases:
        if case in COST_CASES:
            for title, costs in COST_CASES[case](device, options):
                print_costs(options.target, title, costs)
        elif case == "storage":
            is_modelled = options.target == "h100"
            for title, rows in storage.compile_updates(functools.partial(compile_for, device)) if is_modelled else ():
                print_table(f"{options.target}: {title}", storage.HEADER, rows)
        else:
            for title, rows in GUARD_CASES[case](device):
                print_table(f"{options.target}: {title}", HEADER, rows)


if __name__ == "__main__":
    main()
