"""A program after its dtypes are chosen: values, the steps between them, and running those."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lossscale import _jaxprs


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An input, a constant or a step's result.

    Attributes:
        traced_dtype: The type that the original program gave it.
        dtype: The type that it has now.
        fragile: It may not fit half precision, so O2 keeps what uses it in float32 until a matmul.
        is_constant: It is a scalar known while tracing.
        array: The value itself, once known.
        producer: The step that makes it.
        casts: Copies in other types, so that each is made once.
    """

    traced_dtype: Any
    dtype: Any
    fragile: bool = False
    is_constant: bool = False
    array: Any = None
    producer: "Step | None" = None
    casts: dict[Any, "Value"] = dataclasses.field(default_factory=dict)

    @property
    def is_narrowed(self) -> bool:
        return self.dtype != self.traced_dtype


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One operation.

    Attributes:
        operation: Maps the input arrays to a list of output arrays.
        key: Equal for steps whose operations are the same.
        source: The source line and scopes that the operation had.
        cheap: It has no effect and costs little, so it may be delayed and run twice.
        linear: The backward pass keeps none of its floating operands.
    """

    operation: Callable[..., list[Any]]
    key: Hashable
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    source: Any
    cheap: bool
    linear: bool

    def run(self, inputs: Sequence[Any], scopes_opened: int = 0) -> list[Any]:
        with _jaxprs.source_context(self.source, slice(scopes_opened, None)):
            return self.operation(*inputs)


def run_in_order(steps: Sequence[Step]) -> None:
    for step in steps:
        for value, array in zip(step.outputs, step.run([x.array for x in step.inputs]), strict=True):
            value.array = array
