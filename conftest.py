"""Settings that JAX and Keras take only before their first computation, and the sample that `make test` runs."""

import collections
import os
import random
from pathlib import Path

import flax
import jax

os.environ.setdefault("MPLBACKEND", "agg")
os.environ["KERAS_BACKEND"] = "jax"
# By default XLA skips roundings where it can, which would hide half precision's errors from the tests.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_allow_excess_precision=false"
jax.config.update("jax_num_cpu_devices", 4)  # for the mesh tests
# Compiling takes half of the tests' time. The workers share what they compile, and the next run reuses it.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

try:
    import flax.nnx
except (AttributeError, ImportError):
    from tests import without_nnx

    flax.nnx = without_nnx.nnx  # it stays out of `sys.modules`, where lossscale looks for NNX


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a sample of the cases of tests marked `sampled`")


def pytest_configure(config):
    # Optimising machine code costs these small programs more than it saves. The full run keeps it, as users do.
    if config.getoption("--quick"):
        jax.config.update("jax_disable_most_optimizations", True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases[item.nodeid.partition("[")[0], marker.args[0]].append(item)
    left_out = set()
    for (name, count), listed in cases.items():
        left_out.update(random.Random(name).sample(listed, len(listed))[count:])  # the same in every run
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]
