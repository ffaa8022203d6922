"""What the tracker needs from a module library."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lossscale.casting.scopes import ModuleCall

Hookable = tuple[type, str, Any]  # a class, the name of one of its methods, and that method
ScopeOpener = Callable[[Any], contextlib.AbstractContextManager[None]]


class Adapter:
    """A library is reached through its own interceptor or, where it has none, by hooking its classes."""

    library: str

    @property
    def is_imported(self) -> bool:
        return self.library in sys.modules

    @property
    def package(self) -> Any:
        return sys.modules[self.library]

    def owns(self, value: Any) -> bool:
        """Whether `value` is one of the library's modules."""
        return isinstance(value, self.package.Module)

    def describe(self, module: Any) -> ModuleCall | None:
        """A call of `module`, or None if its path is wherever it sits in the autocast function's operands."""
        return None

    def intercept(self, scope_of: ScopeOpener) -> contextlib.AbstractContextManager[Any]:
        """A context in which the library's interceptor runs each module's methods inside `scope_of(module)`."""
        return contextlib.nullcontext()

    def methods_to_hook(self) -> Iterator[Hookable]:
        return iter(())
