"""Whose code a stack frame runs: the user's, one of JAX's numerical routines, or a framework's machinery."""

import functools
import inspect
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import source_info_util

_FRAMEWORKS = frozenset({"jax", "jaxlib", "flax", "optax", "equinox", "haiku", "keras", "chex", "lossscale"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_JAX = os.path.dirname(jax.__file__) + os.sep


def warn(message: str) -> None:
    """Warns at the user's line, however many transformations lie between it and here."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_back is not None and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def user_line(source: Any) -> str:
    """The innermost "file:line" outside the frameworks. Empty inside a framework's own jitted function."""
    for code, instruction in _frames(source):
        if is_users(code.co_filename):
            return f"{code.co_filename}:{source.traceback.code_addr2line(code, instruction)}"
    return ""


def callers_line() -> str:
    """The user's line that is running now."""
    return user_line(source_info_util.current())


def callers_arguments() -> Iterator[Any]:
    """The arguments of the user's functions that are running now."""
    for frame, _ in traceback.walk_stack(None):
        if is_users(frame.f_code.co_filename) and frame.f_code.co_flags & inspect.CO_NEWLOCALS:
            names, rest, keywords, values = inspect.getargvalues(frame)
            yield from (values.get(name) for name in (*names, rest, keywords) if name)


def jax_functions(source: Any) -> Iterator[tuple[list[str], str]]:
    """The `jax_module` and name of each function of JAX between an equation and the code that called JAX."""
    for code, _ in _frames(source):
        if module := jax_module(code.co_filename):
            yield module, code.co_name
        elif not _is_standard(code.co_filename):
            return


@functools.lru_cache(maxsize=1024)
def jax_module(filename: str) -> list[str]:
    """The folders and the name of one of JAX's own files, such as ["scipy", "signal"]. Empty for any other file."""
    return filename.removeprefix(_JAX).removesuffix(".py").split(os.sep) if filename.startswith(_JAX) else []


def _frames(source: Any) -> Iterator[tuple[Any, int]]:
    return zip(*source.traceback.raw_frames(), strict=True) if source.traceback is not None else iter(())


@functools.lru_cache(maxsize=1024)
def is_users(filename: str) -> bool:
    """Whether a file is outside the frameworks, wherever those are installed, and outside the standard library."""
    folders = (folder for name in _FRAMEWORKS for folder in getattr(sys.modules.get(name), "__path__", ()))
    return not filename.startswith(tuple(folder + os.sep for folder in folders)) and not _is_standard(filename)


def _is_standard(filename: str) -> bool:
    return filename.startswith((_STANDARD_LIBRARY, "<frozen")) and f"-packages{os.sep}" not in filename
