"""Flax linen, whose modules know their own paths."""

import contextlib
from collections.abc import Callable
from typing import Any

from lossscale.casting.scopes import ModuleCall, Naming
from lossscale.frameworks.adapter import Adapter, ScopeOpener


class Linen(Adapter):
    library = "flax.linen"

    def describe(self, module: Any) -> ModuleCall:
        path = "/".join(module.path)
        name = "" if path else module.name or type(module).__name__
        return ModuleCall(type(module), Naming.APPLY, path, name, alias=path)

    def intercept(self, scope_of: ScopeOpener) -> contextlib.AbstractContextManager[Any]:
        def interceptor(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            is_bound = context.module.scope is not None
            with scope_of(context.module) if is_bound else contextlib.nullcontext():
                return method(*args, **kwargs)

        return self.package.intercept_methods(interceptor)
