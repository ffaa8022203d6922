"""Opening a `ModuleScope` around each module call while a function is traced."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from lossscale import _nnx_graph
from lossscale._trees import path_name
from lossscale.casting import paths
from lossscale.casting.regions import ModuleScope
from lossscale.frameworks import hooks
from lossscale.frameworks.equinox import Equinox
from lossscale.frameworks.linen import Linen
from lossscale.frameworks.nnx import Nnx

_LINEN = Linen()
_NAMED_BY_POSITION = (Nnx(), Equinox())

# A static attribute, so that an NNX module's path survives nnx.scan, nnx.remat and nnx.jit.
_PATH_ATTRIBUTE = "_lossscale_path"

# Part of JAX's cache key, so that an inner jit traced earlier without scopes is traced again.
_scopes_are_on = jax.make_user_context(default_value=False)


def module_base_classes() -> tuple[type, ...]:
    """The module classes of NNX and Equinox, as far as those have been imported."""
    return tuple(adapter.package.Module for adapter in _NAMED_BY_POSITION if adapter.is_imported)


class ModuleTracker:
    """Knows the modules of one traced call and their paths.

    Attributes:
        called_paths: The path of every module called so far.
    """

    def __init__(self) -> None:
        self.called_paths: set[str] = set()
        self._known: dict[int, tuple[Any, str]] = {}  # holding the module keeps its id from being reused
        self._calls: list[tuple[Any, str]] = []

    def learn(self, operands: Sequence[Any], *, stamp: bool) -> None:
        """Notes the modules in a call's operands. `stamp` writes on NNX ones, so they must be copies."""
        for operand in operands:
            for path, module in _modules_under(operand):
                self._known.setdefault(id(module), (module, path))
                if stamp and _nnx_graph.is_node(module):
                    setattr(module, _PATH_ATTRIBUTE, self._known[id(module)][1])

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """Within this, and in this thread alone, module calls open scopes."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_scopes_are_on(True))
            for adapter in (_LINEN, *_NAMED_BY_POSITION):
                if adapter.is_imported:
                    stack.enter_context(hooks.hooked(adapter.methods_to_hook(), self.scope_of))
                    stack.enter_context(adapter.intercept(self.scope_of))
            yield

    def scope_of(self, module: Any) -> contextlib.AbstractContextManager[None]:
        if _LINEN.is_imported and _LINEN.owns(module):
            return self._scope(module, "/".join(module.path))
        if not isinstance(module, module_base_classes()):  # it only shares a mixin with a module
            return contextlib.nullcontext()
        path = vars(module).get(_PATH_ATTRIBUTE) if hasattr(module, "__dict__") else None
        if path is None:
            if id(module) not in self._known:
                root = self._path_of_stranger(module)
                for inner_path, inner in _modules_under(module):
                    self._known.setdefault(id(inner), (inner, paths.join(root, inner_path)))
            path = self._known[id(module)][1]
        return self._scope(module, path)

    def _path_of_stranger(self, module: Any) -> str:
        """A path for a module made during the call, which is most often a transformation's copy."""
        if not self._calls:
            return ""
        caller, caller_path = self._calls[-1]
        alike = [path for path, other in _modules_under(caller) if type(other) is type(module)]
        return paths.join(caller_path, alike[0] if len(alike) == 1 else type(module).__name__)

    @contextlib.contextmanager
    def _scope(self, module: Any, path: str) -> Iterator[None]:
        self.called_paths.add(path)
        self._calls.append((module, path))
        try:
            with jax.named_scope(ModuleScope.of(path, type(module))):
                yield
        finally:
            self._calls.pop()


def remove_stamps(tree: Any) -> None:
    for _, module in _modules_under(tree):
        if _nnx_graph.is_node(module) and _PATH_ATTRIBUTE in vars(module):
            delattr(module, _PATH_ATTRIBUTE)


def _modules_under(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    bases = module_base_classes()
    if isinstance(tree, bases):
        if _nnx_graph.is_node(tree):
            yield from ((paths.join(prefix, p), x) for p, x in _nnx_graph.walk(tree) if isinstance(x, bases))
            return
        yield prefix, tree
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree and isinstance(x, bases)):
        if node is not tree and isinstance(node, bases):
            yield from _modules_under(node, paths.join(prefix, path_name(path)))
