"""Which module an equation belongs to and which lists apply to it, read from its name stack.

JAX keeps the names given to `jax.named_scope` as the objects they are, so subclasses of `str` carry
the facts and still print as plain names in a profile.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax

from lossscale import _jaxprs
from lossscale.casting import lines, paths

Selector = str | type

_NORM_CLASS = re.compile(r"Norm(ali[sz]ation)?(\d[dD])?$")
# Leaves out the names that einsum, Equinox and jax.checkpoint add.
_USER_SCOPE = re.compile(r"(?!(checkpoint|rematted_computation)$)[\w/-]+")

# A jitted function starts with an empty name stack; this reaches an autocast inside it.
_inside_full_precision = jax.make_user_context(default_value=False)


class ModuleScope(str):
    """A call of a module."""

    path: str
    module_class: type

    @classmethod
    def of(cls, path: str, module_class: type) -> "ModuleScope":
        scope = cls(path.rpartition("/")[2] or module_class.__name__)
        scope.path, scope.module_class = path, module_class
        return scope


class DenyScope(str):
    """A call traced by an autocast, whose deny list also binds any autocast inside it."""

    deny: tuple[Selector, ...]

    @classmethod
    def of(cls, deny: tuple[Selector, ...]) -> "DenyScope":
        scope = cls("deny")
        scope.deny = deny
        return scope


class FullPrecisionScope(str):
    """A `full_precision` region."""


class DecidedScope(str):
    """The work of an autocast, which one further out leaves as it is."""


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A region that `autocast` leaves in float32, at every level. Also a decorator: `@full_precision()`.

    `x.astype(jnp.float32)` cannot do this: on a float32 value it leaves nothing for autocast to see.

    Examples:
        >>> import jax.numpy as jnp
        >>> from lossscale import autocast
        >>> def model(x):
        ...     hidden = x @ x
        ...     with full_precision():
        ...         return hidden @ hidden
        >>> float(autocast(model)(jnp.full((2, 2), 16.0))[0, 0])
        524288.0
    """
    with jax.named_scope(FullPrecisionScope("full_precision")), _inside_full_precision(True):
        yield


def inside_full_precision() -> bool:
    return bool(_inside_full_precision.value)


@dataclasses.dataclass(frozen=True)
class Region:
    """A place in a program.

    Attributes:
        path: The innermost module's path, followed by any `jax.named_scope` names inside it.
        denied: Inside a denied module or `full_precision`.
        decided: Inside the work of another autocast.
        allowed: Inside an allowed module.
        norm: Inside a normalisation layer.
        norm_allowed: That layer is itself on the allow list.
    """

    allow: tuple[Selector, ...] = ()
    deny: tuple[Selector, ...] = ()
    path: str = ""
    denied: bool = False
    decided: bool = False
    allowed: bool = False
    norm: bool = False
    norm_allowed: bool = False

    def enter(self, name_stack: Any) -> "Region":
        """The region after the scopes of a name stack."""
        region = self
        for entry in name_stack.stack:
            name = entry.name
            if isinstance(name, ModuleScope):
                region = _enter_path(region, name.path, name.module_class)
            elif isinstance(name, DenyScope):
                region = dataclasses.replace(region, deny=(*region.deny, *name.deny))
            elif isinstance(name, FullPrecisionScope):
                region = dataclasses.replace(region, denied=True)
            elif isinstance(name, DecidedScope):
                region = dataclasses.replace(region, decided=True)
            elif type(entry).__name__ == "Scope" and _USER_SCOPE.fullmatch(name):
                region = _enter_path(region, paths.join(region.path, name), None)
        return region

    def denies_line_of(self, equation: Any) -> bool:
        selectors = [str(selector) for selector in self.deny if lines.is_line(selector)]
        line = lines.user_line(equation.source_info) if selectors else ""
        return any(lines.names_line(selector, line) for selector in selectors)


def _enter_path(region: Region, path: str, module_class: type | None) -> Region:
    def matches(selector: Selector) -> bool:
        if isinstance(selector, str):
            return paths.covers(selector, path)
        return module_class is not None and issubclass(module_class, selector)

    allowed = [selector for selector in region.allow if matches(selector)]
    parent = path.rpartition("/")[0]
    named_itself = any(isinstance(x, type) or not paths.covers(x, parent) for x in allowed)
    is_norm = module_class is not None and _is_norm(module_class)
    return dataclasses.replace(
        region,
        path=path,
        denied=region.denied or any(map(matches, region.deny)),
        allowed=region.allowed or bool(allowed),
        norm=is_norm or (region.norm and not named_itself),
        norm_allowed=named_itself if is_norm else region.norm_allowed,
    )


def _is_norm(module_class: type) -> bool:
    return any(_NORM_CLASS.search(base.__name__) for base in module_class.__mro__)


def paths_in(jaxpr: Any, region: Region) -> set[str]:
    """The path of every equation, those of nested programs included."""
    found = set()
    for equation in jaxpr.eqns:
        inner = region.enter(equation.source_info.name_stack)
        found |= {inner.path}.union(*(paths_in(body, inner) for body in _jaxprs.bodies(equation)))
    return found
