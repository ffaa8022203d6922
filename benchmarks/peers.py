"""The libraries that the benchmarks compare with where they are installed."""

import functools
import importlib


@functools.cache
def optional(name):
    """The module, or None if it cannot be imported, in which case its rows are left out."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # beside a JAX that it does not know, an installed peer can raise anything
        print(f"\nSkipped {name}'s rows: {type(error).__name__}: {error}", flush=True)
        return None
