"""Time the guard and autocast beside their peers, on the back end present."""

import argparse
import functools
import os
import platform
import statistics
import timeit
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import lossscale as ls
from benchmarks import architectures, models, precisions
from benchmarks.guards import CHECKS, OPTIMIZERS, NoGuard, guards
from benchmarks.measure import compile_timed, megabytes, paired_ratio, print_table, time_rounds


def random_tree(name):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(leaf.shape, np.float32) / 100) for leaf in models.tree_shapes(name)]


def report(title, seconds, programs=None):
    """Prints times beside the first contender's. `programs` holds the results of `compile_timed`."""
    baseline = next(iter(seconds.values()))
    rows = [
        [
            name,
            f"{statistics.median(times) * 1e3:.1f} ms",
            "{:.2f} ({:.2f} to {:.2f})".format(*paired_ratio(times, baseline)),
        ]
        for name, times in seconds.items()
    ]
    for row in rows if programs else ():
        compiled, compile_seconds = programs[row[0]]
        row += [megabytes(compiled.memory_analysis().temp_size_in_bytes), f"{compile_seconds:.1f} s"]
    print_table(title, ["", "Time", "Ratio", "Temporary memory", "Compile"][: len(rows[0])], rows)


def race(title, inner, params, step, data, budget, *, compiled=True, peers=True):
    """Times `step(guard, run, data)` for every guard. They take turns training the same parameters."""
    contenders = {guard.name: guard for guard in guards(inner, peers)}
    contenders["no guard again, to show the noise"] = NoGuard(inner)
    states = {name: guard.init(params) for name, guard in contenders.items()}
    shared = [params, inner.init(params)]
    steps = {name: functools.partial(step, guard) for name, guard in contenders.items()}
    programs = None
    if compiled:
        programs = {name: compile_timed(steps[name], (*shared, states[name]), data, donate_argnums=0) for name in steps}
        steps = {name: program for name, (program, _) in programs.items()}

    def take_turn(name):
        *shared[:], states[name] = steps[name]((*shared, states[name]), data)
        return shared

    seconds = time_rounds({name: functools.partial(take_turn, name) for name in steps}, budget)
    if any(ls.stats(state).skipped_steps for name, state in states.items() if name.startswith("lossscale")):
        raise RuntimeError(f"{title}: steps were skipped, so these are not the times of training steps.")
    report(title, seconds, programs)


def bench_check(options):
    for name in options.trees:
        tree = random_tree(name)
        programs = {label: compile_timed(check, tree) for label, check in CHECKS.items()}
        calls = {label: functools.partial(program, tree) for label, (program, _) in programs.items()}
        report(f"Finite check, {name}", time_rounds(calls, options.seconds / 4), programs)


def update(guard, run, grads):
    return guard.update(run, grads)


def bench_update(options):
    for name in options.trees:
        title, peers = f"AdamW update, {name}", len(models.tree_shapes(name)) < 500 or options.all_peers
        race(title, OPTIMIZERS["AdamW"], random_tree(name), update, random_tree(name), options.seconds, peers=peers)


def bench_clipped(options):
    label, name = "clipping + AdamW", options.trees[0]
    race(f"{label} update, {name}", OPTIMIZERS[label], random_tree(name), update, random_tree(name), options.seconds)


def bench_eager(options):
    name = options.trees[0]
    params, grads = random_tree(name), random_tree(name)
    race(f"Eager AdamW update, {name}", OPTIMIZERS["AdamW"], params, update, grads, options.seconds, compiled=False)


def bench_step(options):
    for title, model, batch in models.training_cases():
        if title not in options.steps:
            continue

        def train(guard, run, batch, model=model):
            return guard.train(run, lambda weights: model.apply(weights, batch))

        params = model.init(jax.random.key(0), batch)
        race(f"Whole float16 step, {title}", OPTIMIZERS["AdamW"], params, train, batch, 4 * options.seconds)


def bench_tracing(_):
    tokens = jnp.zeros((32, 256), jnp.int32)
    wraps = {"float32": lambda fn: fn, **{x: functools.partial(ls.autocast, level=x) for x in ("O1", "O2")}}
    rows = []
    for layers in (12, 40, 120):
        model = models.Transformer(layers, 512)
        params = jax.eval_shape(model.init, jax.random.key(0), tokens)

        def trace_gradient(wrap, model=model, params=params):
            jax.make_jaxpr(jax.grad(wrap(lambda params: model.apply(params, tokens))))(params)

        calls = [functools.partial(trace_gradient, wrap) for wrap in wraps.values()]
        seconds = [min(timeit.repeat(call, "gc.enable()", number=1, repeat=2)) for call in calls]
        rows.append([layers, *(f"{time:.2f} s ({time / seconds[0]:.2f})" for time in seconds)])
    print_table("Tracing a transformer's gradient, best of two", ["Layers", *wraps], rows)


def time_gradients(title, case, ways, budget):
    if jax.default_backend() == "cpu":
        print(f"\n{title} is sized for an accelerator, and there is none. make bench-compile models its cost.")
        return
    batch, programs, calls = precisions.random_batch(case), {}, {}
    for label, way in ways.items():
        loss_fn, init = way(case)
        variables = jax.jit(init)(batch)
        programs[label] = compile_timed(jax.value_and_grad(loss_fn, has_aux=True), variables, batch)
        calls[label] = functools.partial(programs[label][0], variables, batch)
    report(f"Value and gradient of {title}", time_rounds(calls, budget), programs)


def bench_autocast(options):
    ways = precisions.of_autocast("bfloat16" if jax.default_backend() == "tpu" else "float16")
    for name in options.models:
        time_gradients(name, architectures.CASES[name], ways, options.seconds)


def bench_scaling(options):
    time_gradients("GPT at width 4096", architectures.WIDE_GPT, precisions.of_scaling(), options.seconds)


def bench_accuracy(_):
    """Each way's gradient error on a small GPT. Flax's layers first see the batch 20 times, to learn their scales."""
    case = architectures.Case(models.Transformer(2, 256), architectures.tokens(8, 128))
    batch = precisions.random_batch(case)
    params = jax.jit(case.init)(batch)["params"]
    exact, _ = ravel_pytree(jax.jit(jax.grad(case.loss_fn(), has_aux=True))({"params": params}, batch)[0])
    rows = []
    for label, way in precisions.of_scaling().items():
        loss_fn, init = way(case)
        variables, gradient = {**jax.jit(init)(batch), "params": params}, jax.jit(jax.grad(loss_fn, has_aux=True))
        for _ in range(20 if len(variables) > 1 else 1):
            grads, _ = gradient(variables, batch)
            variables = {**grads, "params": params}
        error = jnp.linalg.norm(ravel_pytree(grads["params"])[0] - exact) / jnp.linalg.norm(exact)
        rows.append([label, f"{error:.2%}"])
    print_table("Gradient error of GPT at width 256, from float32's", ["", "Relative L2 error"], rows)


CASES = {
    "check": bench_check,
    "update": bench_update,
    "clipped": bench_clipped,
    "step": bench_step,
    "eager": bench_eager,
    "tracing": bench_tracing,
    "autocast": bench_autocast,
    "scaling": bench_scaling,
    "accuracy": bench_accuracy,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--trees", nargs="+", choices=models.TREES, default=list(models.TREES), metavar="NAME")
    parser.add_argument("--steps", nargs="+", choices=["transformer", "ResNet"], default=["transformer", "ResNet"])
    parser.add_argument("--seconds", type=float, default=20, help="time spent on the runs of one table")
    parser.add_argument("--all-peers", action="store_true", help="also at 1,500 leaves, where they compile slowly")
    precisions.add_options(parser)
    options = parser.parse_args()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "flax", "optax", "jmp"))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    for case in options.cases:
        CASES[case](options)


if __name__ == "__main__":
    main()
