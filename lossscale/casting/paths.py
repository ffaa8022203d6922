"""Patterns over module and parameter paths such as "encoder/layers/0/attention"."""

import fnmatch
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from lossscale._checks import nearest


def as_tuple(selectors: Any) -> tuple[Any, ...]:
    """One selector or many, as a tuple. A string is one path, not its letters."""
    if selectors is None:
        return ()
    single = isinstance(selectors, str | type) or not isinstance(selectors, Iterable)
    return (selectors,) if single else tuple(selectors)


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def ancestry(path: str) -> list[str]:
    """`path` and each path above it, except the root."""
    parts = path.split("/") if path else []
    return ["/".join(parts[: end + 1]) for end in range(len(parts))]


def covers(pattern: str, path: str) -> bool:
    """Whether `pattern` matches `path` or a path above it. `*` also crosses slashes."""
    pattern = pattern.strip("/")
    forms = {pattern, pattern.removeprefix("**/")}
    return any(fnmatch.fnmatchcase(above, form) for above in ancestry(path) for form in forms)


def warn_unmatched(argument: str, selectors: Iterable[Any], paths: Collection[str], stacklevel: int) -> None:
    for pattern in selectors:
        if isinstance(pattern, str) and not any(covers(pattern, path) for path in paths):
            known = sorted({above for path in paths for above in ancestry(path)})
            nested = [path for path in known if path.endswith(f"/{pattern}")]
            hint = f" Did you mean {nested[0]!r} or '*/{pattern}'?" if nested else nearest(pattern, known)
            listing = f"Paths include {known[:8]}." if known else "No paths were found."
            warnings.warn(f"{argument}={pattern!r} matched nothing.{hint} {listing}", stacklevel=stacklevel + 1)
