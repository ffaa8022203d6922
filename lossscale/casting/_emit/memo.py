"""Remembering what was built from a jaxpr for as long as JAX keeps that jaxpr.

JAX finds a compiled program by the identity of its jaxpr, so an eager call that built a new one would compile again.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

# Enough for a jitted function that every layer of a deep model calls with other settings.
_MOST_VERSIONS = 256

_lock = threading.Lock()
_versions: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def remembered(program: Any, key: Hashable, build: Callable[[], Any]) -> Any:
    """`build()`, or its earlier result for this program and key. Neither may refer to `program`."""
    with _lock:
        versions = _versions.setdefault(program, {})
        built = versions.get(key)
    if built is None:
        built = build()
        with _lock:
            if len(versions) == _MOST_VERSIONS:
                del versions[next(iter(versions))]
            versions[key] = built
    return built
