"""A stand-in for NNX where Flax cannot import it, which skips a test at its first use of NNX."""

import pytest


class _Skips(type):
    """A class that can be named, subclassed and used as a decorator while test modules are imported."""

    def __getattr__(cls, name):
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        return _Skips(name, (), {})

    def __call__(cls, *args, **kwargs):
        if len(args) == 1 and callable(args[0]):
            return cls
        pytest.skip("Flax cannot import NNX under this JAX", allow_module_level=True)


nnx = _Skips("nnx", (), {})
