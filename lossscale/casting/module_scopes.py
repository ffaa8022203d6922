"""Opening a `ModuleScope` around each module call while a function is traced."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from lossscale import _nnx_graph
from lossscale._trees import path_name
from lossscale.casting import paths
from lossscale.casting.regions import ModuleScope

# A static attribute, so that an NNX module's path survives nnx.scan, nnx.remat and nnx.jit.
_PATH_ATTRIBUTE = "_lossscale_path"

# Part of JAX's cache key, so that an inner jit traced earlier without scopes is traced again.
_scopes_are_on = jax.make_user_context(default_value=False)


def module_base_classes() -> tuple[type, ...]:
    """The module classes of NNX and Equinox, as far as those have been imported."""
    return tuple(sys.modules[name].Module for name in ("flax.nnx", "equinox") if name in sys.modules)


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
            stack.enter_context(_hooks.installed())
            stack.callback(_tracker.reset, _tracker.set(self))
            if "flax.linen" in sys.modules:
                stack.enter_context(sys.modules["flax.linen"].intercept_methods(self._call_linen))
            yield

    def _call_linen(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        with self._scope(module, "/".join(module.path)):
            return method(*args, **kwargs)

    def scope_of(self, module: Any) -> contextlib.AbstractContextManager[None]:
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


_tracker: contextvars.ContextVar[ModuleTracker | None] = contextvars.ContextVar("tracker", default=None)


@dataclasses.dataclass
class _MethodHooks:
    """Wraps the methods of NNX and Equinox modules while any thread is tracking.

    Neither library has an interceptor, and a loss function may build its modules itself, so only their
    classes can be reached. A hook does nothing in a thread that is not tracking.
    """

    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    users: int = 0
    originals: dict[tuple[type, str], Any] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self.lock:
            self.users += 1
        try:
            with self.lock:
                for owner, name, method in _module_methods():
                    if (owner, name) not in self.originals:
                        type.__setattr__(owner, name, _hook(method))
                        self.originals[owner, name] = method
            yield
        finally:
            with self.lock:
                self.users -= 1
                while self.originals and not self.users:
                    (owner, name), method = self.originals.popitem()
                    type.__setattr__(owner, name, method)


_hooks = _MethodHooks()


def _module_methods() -> Iterator[tuple[type, str, Any]]:
    bases = module_base_classes()
    owners: set[type] = set()
    unvisited = list(bases)
    while unvisited:
        module_class = unvisited.pop()
        unvisited.extend(type.__subclasses__(module_class))
        owners.update(module_class.__mro__)  # mixins too
    for owner in owners.difference(*(base.__mro__ for base in bases)):
        package, _, subpackage = owner.__module__.partition(".")
        if package in ("builtins", "collections") or (package == "equinox" and not subpackage.startswith("nn")):
            continue
        for name, method in list(vars(owner).items()):
            is_call = name == "__call__" and hasattr(method, "__get__")
            if is_call or (inspect.isfunction(method) and not name.startswith("_")):
                yield owner, name, method


def _hook(method: Any) -> Callable[..., Any]:
    @functools.wraps(method, updated=("__dict__",) if inspect.isfunction(method) else ())
    def hooked(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracker = _tracker.get()
        bound = method.__get__(module, type(module))
        if tracker is None or not isinstance(module, module_base_classes()):
            return bound(*args, **kwargs)
        with tracker.scope_of(module):
            return bound(*args, **kwargs)

    return hooked
