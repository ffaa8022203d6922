"""The levels O1 to O3, as rules that say which type one equation runs in."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from lossscale.casting import primitives
from lossscale.casting.regions import Region
from lossscale.casting.steps import Value


class Rules(enum.Enum):
    """What is narrowed in a region."""

    NOTHING = enum.auto()
    MATMULS = enum.auto()
    SAFE_OPERATIONS = enum.auto()
    EVERYTHING = enum.auto()

    @property
    def beyond_matmuls(self) -> bool:
        return self in (Rules.SAFE_OPERATIONS, Rules.EVERYTHING)


class Choice(NamedTuple):
    """How one equation runs.

    Attributes:
        narrow: Its float32 operands and results take the compute dtype.
        fragile: Its results may not fit the compute dtype.
    """

    narrow: bool
    fragile: bool


def rules_for(level: str, region: Region) -> Rules:
    if region.denied or region.decided or (level == "O1" and region.allow and not region.allowed):
        return Rules.NOTHING
    if level == "O3" or (region.norm and region.norm_allowed):
        return Rules.EVERYTHING
    if region.norm or (level == "O1" and not region.allow):
        return Rules.MATMULS
    return Rules.SAFE_OPERATIONS


def choose(rules: Rules, region: Region, equation: Any, inputs: Sequence[Value]) -> Choice:
    """The choice for an equation that is neither a matmul nor a nested program."""
    if not rules.beyond_matmuls:
        # A normalisation layer's results are small; a denied module's may be why it was denied.
        return Choice(narrow=False, fragile=rules is Rules.NOTHING)
    name = equation.primitive.name
    operands = [value for value in inputs if value.traced_dtype == jnp.float32]
    any_narrow = any(value.is_narrowed for value in operands)
    any_fragile = any(value.fragile for value in operands)
    if name == "convert_element_type":
        same_type = equation.params["new_dtype"] == inputs[0].traced_dtype
        from_integer = jnp.issubdtype(inputs[0].traced_dtype, jnp.integer)
        return Choice(narrow=same_type and any_narrow, fragile=any_fragile or from_integer)
    if name in primitives.MOVES or name == "gather":
        return Choice(narrow=any_narrow and name != "gather", fragile=any_fragile)
    fragile_result = name not in primitives.BOUNDED
    rank = equation.outvars[0].aval.ndim if equation.outvars and operands else 0
    if rules is Rules.EVERYTHING and name in primitives.PLAIN | primitives.RANGE_SENSITIVE:
        if region.norm and rank <= 1:
            return Choice(narrow=False, fragile=False)  # a per-channel statistic, which may be stored
        narrow = bool(operands) and (any_narrow or not any(x.fragile and not x.is_constant for x in operands))
        return Choice(narrow, fragile=not narrow and fragile_result)
    if name in primitives.PLAIN and not any_fragile and not _is_sensitive_use(name, operands):
        return Choice(narrow=rank > 0, fragile=False)
    return Choice(narrow=False, fragile=fragile_result)


def _is_sensitive_use(name: str, operands: Sequence[Value]) -> bool:
    if name == "mul":  # a square, written as h * h
        return len(operands) == 2 and operands[0] is operands[1]
    # A difference from float32 data, such as a target, is no better than the rounding of that data.
    return name == "sub" and any(not value.is_narrowed and not value.is_constant for value in operands)
