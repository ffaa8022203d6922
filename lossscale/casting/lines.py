"""The line of a user's code that an equation came from, and selectors such as "model.py:42" that name one."""

import functools
import os
import re
import sysconfig
from typing import Any

from lossscale import _jaxprs

_LINE = re.compile(r".+:\d+")
_FRAMEWORKS = frozenset({"jax", "jaxlib", "flax", "optax", "equinox", "lossscale"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def user_line(source: Any) -> str:
    """The innermost "file:line" outside the frameworks. Empty inside a framework's own jitted function."""
    if source.traceback is not None:
        for code, instruction in zip(*source.traceback.raw_frames(), strict=True):
            if _is_users(code.co_filename):
                return f"{code.co_filename}:{source.traceback.code_addr2line(code, instruction)}"
    return ""


@functools.lru_cache(maxsize=1024)
def _is_users(filename: str) -> bool:
    _, installed, inside = filename.rpartition(f"-packages{os.sep}")
    if installed:
        return inside.partition(os.sep)[0] not in _FRAMEWORKS
    return not filename.startswith((_STANDARD_LIBRARY, _PACKAGE, "<frozen"))


def is_line(selector: Any) -> bool:
    return isinstance(selector, str) and _LINE.fullmatch(selector) is not None


def names_line(selector: str, line: str) -> bool:
    return line == selector or line.endswith(os.sep + selector)


def lines_in(jaxpr: Any) -> set[str]:
    return {user_line(equation.source_info) for equation in _jaxprs.equations(jaxpr)}
