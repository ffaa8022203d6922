"""Timing contenders against each other, and printing the result."""

import math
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


def time_rounds(calls, budget):
    """The time of each call in each of at least nine rounds, which take about `budget` seconds together.

    A round runs every call twice, in shuffled order, and keeps the second time: otherwise a contender inherits
    the caches and the allocator state of the one before it.
    """
    samples = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < 9 or time.perf_counter() < deadline:
        for name in random.Random(rounds).sample(list(calls), len(calls)):
            jax.block_until_ready(calls[name]())
            start = time.perf_counter()
            jax.block_until_ready(calls[name]())
            samples[name].append(time.perf_counter() - start)
        rounds += 1
    return samples


def paired_ratio(times, baseline_times):
    """The median ratio of times from the same round, so that a machine's slow spells cancel, and its 95% interval."""
    ratios = sorted(first / second for first, second in zip(times, baseline_times, strict=True))
    outside = max(0, math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))))
    return statistics.median(ratios), ratios[outside], ratios[-1 - outside]


def print_table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def megabytes(count):
    return f"{count / 1e6:.1f} MB"
