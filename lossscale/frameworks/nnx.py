"""Flax NNX, whose modules are named by where they sit in the call's operands."""

from collections.abc import Iterator

from lossscale.frameworks.adapter import Adapter, Hookable
from lossscale.frameworks.hooks import methods_of_subclasses


class Nnx(Adapter):
    library = "flax.nnx"

    def methods_to_hook(self) -> Iterator[Hookable]:
        return methods_of_subclasses(self.package.Module)
