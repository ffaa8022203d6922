"""Keras 3, all of whose layers are called through one base class."""

from collections.abc import Iterator
from typing import Any

from lossscale.casting.scopes import ModuleCall, Naming
from lossscale.frameworks.adapter import Adapter, Hookable


class Keras(Adapter):
    library = "keras"

    def owns(self, value: Any) -> bool:
        return isinstance(value, self.package.layers.Layer)

    def describe(self, module: Any) -> ModuleCall:
        # Keras follows with a scope of the layer's name, unless the call is stateless.
        return ModuleCall(type(module), Naming.CALLER, "", module.name, alias=getattr(module, "path", None) or "")

    def methods_to_hook(self) -> Iterator[Hookable]:
        layer = self.package.layers.Layer
        return ((layer, name, vars(layer)[name]) for name in ("__call__", "stateless_call") if name in vars(layer))
