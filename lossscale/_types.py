"""Type variables, with which a wrapped function keeps its signature and a tree its type."""

from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
State = TypeVar("State")
Tree = TypeVar("Tree")
