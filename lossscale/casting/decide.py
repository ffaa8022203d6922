"""How one equation runs. Deciding reads the equation and its operands, and builds nothing."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lossscale import _jaxprs
from lossscale.casting import nested, primitives
from lossscale.casting.levels import Level, Rules
from lossscale.casting.regions import Region
from lossscale.casting.steps import Value


class Lowering(enum.Enum):
    AS_TRACED = enum.auto()
    ALREADY_NARROW = enum.auto()
    MATMUL = enum.auto()
    WIDE_MATMUL = enum.auto()
    INLINED = enum.auto()
    REBUILT = enum.auto()


class Decision(NamedTuple):
    """How one equation runs.

    Attributes:
        narrow: Its float32 operands and results take the compute dtype.
        fragile: Its results may not fit the compute dtype.
        cheap: It may run twice although its primitive is not listed as cheap.
        precise: It is or holds a matmul that asks for a precision.
    """

    narrow: bool
    fragile: bool
    lowering: Lowering = Lowering.AS_TRACED
    cheap: bool = False
    precise: bool = False


def decide(level: Level, dtype: Any, region: Region, equation: Any, inputs: Sequence[Value]) -> Decision:
    rules = level.rules_in(region)
    if equation.primitive.name in primitives.MATMULS:
        return _decide_matmul(rules, dtype, equation, inputs)
    if equation.primitive.name in nested.REBUILDERS:
        return _decide_nested(level, region, equation, inputs)
    return _decide_operation(rules, region, equation, inputs)


def _decide_matmul(rules: Rules, dtype: Any, equation: Any, inputs: Sequence[Value]) -> Decision:
    operand_types = {value.traced_dtype for value in inputs[:2]}
    wanted = rules is not Rules.NOTHING and operand_types <= {np.dtype(np.float32), dtype}
    if not (wanted and primitives.is_narrowable_matmul(equation)):
        return Decision(narrow=False, fragile=True, precise=wanted and primitives.asks_for_precision(equation))
    if operand_types == {dtype}:
        return Decision(narrow=False, fragile=True, lowering=Lowering.ALREADY_NARROW)
    is_batched = primitives.is_batched_dot(equation) and equation.outvars[0].aval.dtype == np.float32
    if dtype == np.float16 and rules is not Rules.EVERYTHING and is_batched:
        # Attention logits overflow float16. Computing them again costs less than keeping them in float32.
        return Decision(narrow=True, fragile=True, lowering=Lowering.WIDE_MATMUL, cheap=primitives.expands(equation))
    return Decision(narrow=True, fragile=False, lowering=Lowering.MATMUL)


def _decide_nested(level: Level, region: Region, equation: Any, inputs: Sequence[Value]) -> Decision:
    name, rules = equation.primitive.name, level.rules_in(region)
    inside = list(_jaxprs.nested_equations(equation))
    names = {inner.primitive.name for inner in inside} - primitives.PLAIN_CALLS - primitives.CUSTOM_CALLS
    is_call = name in primitives.PLAIN_CALLS | primitives.CUSTOM_CALLS
    cheap = is_call and names <= primitives.CHEAP
    has_work = any(primitives.is_narrowable_matmul(inner) or primitives.is_opaque_call(inner) for inner in inside)
    precise = not has_work and bool(names & primitives.MATMULS)
    if name == "custom_jvp_call" and rules.beyond_matmuls:
        safe = names <= primitives.PLAIN | primitives.MOVES | primitives.OTHER_CHEAP
        has_work |= (cheap if rules is Rules.EVERYTHING else safe) and not any(x.fragile for x in inputs)
    elif name != "custom_vjp_call" and (rules.beyond_matmuls or region.allow):
        # A call with other primitives in it is library code, such as a solver, and is left whole.
        has_work |= cheap or not is_call
    if region.denied or region.decided or not has_work:
        return Decision(narrow=False, fragile=rules is not Rules.MATMULS, cheap=cheap, precise=precise)
    inlined = (level.usual.beyond_matmuls or bool(region.allow)) and nested.is_plain_jit(equation)
    lowering = Lowering.INLINED if inlined else Lowering.REBUILT
    return Decision(False, rules is Rules.SAFE_OPERATIONS and not cheap, lowering, cheap, precise)


def _decide_operation(rules: Rules, region: Region, equation: Any, inputs: Sequence[Value]) -> Decision:
    """The choice for an equation that is neither a matmul nor a nested program."""
    if not rules.beyond_matmuls:
        # A normalisation layer's results are small; a denied module's may be why it was denied.
        return Decision(narrow=False, fragile=rules is Rules.NOTHING)
    name = equation.primitive.name
    operands = [value for value in inputs if value.traced_dtype == jnp.float32]
    any_narrow = any(value.is_narrowed for value in operands)
    any_fragile = any(value.fragile for value in operands)
    if name == "convert_element_type":
        same_type = equation.params["new_dtype"] == inputs[0].traced_dtype
        from_integer = jnp.issubdtype(inputs[0].traced_dtype, jnp.integer)
        return Decision(narrow=same_type and any_narrow, fragile=any_fragile or from_integer)
    if name in primitives.MOVES or name == "gather":
        return Decision(narrow=any_narrow and name != "gather", fragile=any_fragile)
    fragile_result = name not in primitives.BOUNDED
    rank = equation.outvars[0].aval.ndim if equation.outvars and operands else 0
    if rules is Rules.EVERYTHING and name in primitives.PLAIN | primitives.RANGE_SENSITIVE:
        if region.norm and rank <= 1:
            return Decision(narrow=False, fragile=False)  # a per-channel statistic, which may be stored
        narrow = bool(operands) and (any_narrow or not any(x.fragile and not x.is_constant for x in operands))
        return Decision(narrow, fragile=not narrow and fragile_result)
    if name in primitives.PLAIN and not any_fragile and not _is_sensitive_use(name, operands):
        return Decision(narrow=rank > 0, fragile=False)
    return Decision(narrow=False, fragile=fragile_result)


def _is_sensitive_use(name: str, operands: Sequence[Value]) -> bool:
    if name == "mul":  # a square, written as h * h
        return len(operands) == 2 and operands[0] is operands[1]
    # A difference from float32 data, such as a target, is no better than the rounding of that data.
    return name == "sub" and any(not value.is_narrowed and not value.is_constant for value in operands)
