"""Haiku, which opens a scope with each module's name itself."""

import contextlib
from collections.abc import Callable
from typing import Any

from lossscale.casting.scopes import ModuleCall, Naming
from lossscale.frameworks.adapter import Adapter, ScopeOpener


class Haiku(Adapter):
    library = "haiku"

    def describe(self, module: Any) -> ModuleCall:
        return ModuleCall(type(module), Naming.CALLER, "", alias=module.module_name)

    def intercept(self, scope_of: ScopeOpener) -> contextlib.AbstractContextManager[Any]:
        def interceptor(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            is_built = context.method_name != "__init__" and hasattr(context.module, "module_name")
            with scope_of(context.module) if is_built else contextlib.nullcontext():
                return method(*args, **kwargs)

        return self.package.intercept_methods(interceptor)
