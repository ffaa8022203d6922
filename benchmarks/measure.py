"""Timing contenders against each other, and printing the result."""

import concurrent.futures
import contextlib
import math
import os
import random
import statistics
import sys
import time
import traceback

import jax

from benchmarks import roofline


class Failures(list):
    """The names of the parts of a run that failed. The other parts go on."""

    def add(self, name, reason):
        self.append(name)
        print(f"\nFAILED: {name}: {reason}", flush=True)

    @contextlib.contextmanager
    def of(self, name):
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add(name, f"{type(error).__name__}: {error}".splitlines()[0][:300])

    def exit(self):
        sys.exit(f"Failed: {'; '.join(self)}" if self else 0)


def compile_each(lower, contenders, failures):
    """Compiles `lower(contender)` for each, side by side, since a GPU's compiler takes far longer than the runs."""
    started, programs = {}, {}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, contender in contenders.items():
            with failures.of(name):
                started[name] = pool.submit(lower(contender).compile)
    for name, future in started.items():
        with failures.of(name):
            programs[name] = future.result()
    return programs


def compile_timed(fn, *args, **jit_options):
    """The compiled function, and the seconds that tracing, lowering and compiling took from cold caches."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(fn, **jit_options).lower(*args).compile()
    return compiled, time.perf_counter() - start


def repeating(step, state, *args):
    """A call that runs `state = step(state, *args)`, so that `step` may overwrite its state."""

    def call():
        nonlocal state
        state = step(state, *args)
        return state

    return call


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


def ratio_cell(times, baseline_times):
    return "{:.2f} ({:.2f} to {:.2f})".format(*paired_ratio(times, baseline_times))


def time_columns(seconds):
    """Columns for `print_columns`: each contender's time, and its ratio to the first one's."""
    baseline = next(iter(seconds.values()))
    return {
        "Time": {name: f"{statistics.median(times) * 1e3:.2f} ms" for name, times in seconds.items()},
        "Ratio": {name: ratio_cell(times, baseline) for name, times in seconds.items()},
    }


def program_columns(programs, seconds, gpu=None):
    """Columns for each compiled program's memory and, given a GPU's name, for how far its model is from the timing."""
    memory = {name: megabytes(program.memory_analysis().temp_size_in_bytes) for name, program in programs.items()}
    modelled = {}
    for name in (name for name in seconds if gpu and name in programs):
        try:
            modelled[name] = roofline.milliseconds(roofline.kernels(programs[name].as_text(), gpu))
        except Exception as error:  # the timing is worth more than its model
            print(f"\nThere is no model of {name}. {type(error).__name__}: {error}")
    if not modelled:
        return {"Temporary memory": memory}
    baseline = modelled.get(next(iter(seconds)))
    return {
        "Temporary memory": memory,
        f"Modelled for {gpu}": {name: f"{time:.2f} ms" for name, time in modelled.items()},
        "Modelled ratio": {name: f"{time / baseline:.2f}" for name, time in modelled.items() if baseline},
        "Timed / modelled": {name: f"{1e3 * statistics.median(seconds[name]) / x:.2f}" for name, x in modelled.items()},
    }


def report(title, seconds, programs=None, gpu=None):
    """Prints times beside the first contender's. `programs` holds the results of `compile_timed`."""
    columns = time_columns(seconds)
    if programs:
        columns |= program_columns({name: program for name, (program, _) in programs.items()}, seconds, gpu)
        columns["Compile"] = {name: f"{time:.1f} s" for name, (_, time) in programs.items()}
    print_columns(title, columns)


def print_columns(title, columns):
    """`columns` maps each heading to its cells, by the names of their rows. The first column has every row."""
    rows = [[name, *(cells.get(name, "") for cells in columns.values())] for name in next(iter(columns.values()))]
    print_table(title, ["", *columns], rows)


def print_table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def megabytes(count):
    return f"{count / 1e6:.1f} MB"
