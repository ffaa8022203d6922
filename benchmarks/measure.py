"""Timing contenders against each other, and printing the result."""

import random
import statistics
import time

import jax


def compile_timed(fn, *args, **jit_options):
    """The compiled function, and the seconds that tracing, lowering and compiling took from cold caches."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(fn, **jit_options).lower(*args).compile()
    return compiled, time.perf_counter() - start


def median_seconds(calls, budget, burst=3):
    """The median time of each call, over at least five rounds and about `budget` seconds.

    Each round runs a short burst of every call, in shuffled order, and drops the burst's first: in a fixed order,
    a contender inherits the caches and the allocator state of the one before it.
    """
    samples = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < 5 or time.perf_counter() < deadline:
        for name in random.Random(rounds).sample(list(calls), len(calls)):
            jax.block_until_ready(calls[name]())
            for _ in range(burst):
                start = time.perf_counter()
                jax.block_until_ready(calls[name]())
                samples[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def megabytes(count):
    return f"{count / 1e6:.1f} MB"
