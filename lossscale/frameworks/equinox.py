"""Equinox, whose modules are named by where they sit in the call's operands."""

from collections.abc import Iterator

from lossscale.frameworks.adapter import Adapter, Hookable
from lossscale.frameworks.hooks import methods_of_subclasses


class Equinox(Adapter):
    library = "equinox"

    def methods_to_hook(self) -> Iterator[Hookable]:
        return (entry for entry in methods_of_subclasses(self.package.Module) if not _is_machinery(entry[0]))


def _is_machinery(module_class: type) -> bool:
    """Equinox's transformations are modules too, but no part of a model."""
    package, _, subpackage = module_class.__module__.partition(".")
    return package == "equinox" and not subpackage.startswith("nn")
