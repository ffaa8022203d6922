"""Which parameters are stacks of layers, experts or models, told by how the forward pass takes them apart.

One layer's gradient can be wholly wrong and still vanish in the norm of the stack, so each is judged alone.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from lossscale._jax import jaxprs, primitives

# More parts than this are the rows of a table or the steps of a sequence.
_MOST_LAYERS = 1024
_TAKE_APART = frozenset({"slice", "dynamic_slice", "split"})


class _View(NamedTuple):
    """A value made from one parameter, with the parameter's axis for each of its own."""

    path: str
    axes: tuple[int, ...]


def stacked_axes(loss_program: Any, parameters: Mapping[str, Any]) -> dict[str, list[int]]:
    """For each stacked parameter, the axes that count its layers. The parameters are constants of the program."""
    jaxpr, consts = jaxprs.open_up(loss_program)
    views = {id(array): _View(path, tuple(range(array.ndim))) for path, array in parameters.items()}
    found: dict[str, set[int]] = collections.defaultdict(set)
    _follow(jaxpr, {var: views[id(x)] for var, x in zip(jaxpr.constvars, consts, strict=True) if id(x) in views}, found)
    counts = {path: math.prod(parameters[path].shape[axis] for axis in axes) for path, axes in found.items()}
    return {path: sorted(found[path]) for path, count in counts.items() if 1 < count <= _MOST_LAYERS}


def _follow(jaxpr: Any, views: dict[Any, _View], found: dict[str, set[int]]) -> list[_View | None]:
    """Adds to `found`, and gives the views among the program's results."""

    def read(atoms: Sequence[Any]) -> list[_View | None]:
        return [views.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]

    for equation in jaxpr.eqns:
        operands, results = read(equation.invars), list[_View | None]()
        if not any(operands):
            continue
        for position, view in enumerate(operands):
            if view:
                found[view.path].update(view.axes[axis] for axis in _separated_axes(equation, position))
        if equation.primitive.name in primitives.PASS_OPERANDS:
            for program in jaxprs.programs(equation):
                body, _ = jaxprs.open_up(program)
                given = (operands[position] for position in jaxprs.operand_positions(equation, program))
                inside = {var: _last_axes(view, var) for var, view in zip(body.invars, given, strict=True) if view}
                results = _follow(body, inside, found)
        else:
            results = [_result_view(equation, operands, var) for var in equation.outvars]
        pairs = zip(equation.outvars, results, strict=False)
        views.update((var, view) for var, view in pairs if view and len(view.axes) == var.aval.ndim)
    return read(jaxpr.outvars)


def _last_axes(view: _View, var: Any) -> _View:
    """Drops the axis that a scan runs over."""
    return view._replace(axes=view.axes[len(view.axes) - var.aval.ndim :])


def _separated_axes(equation: Any, position: int) -> Sequence[int]:
    """The axes of an operand along which an equation treats each index as a thing of its own."""
    name, shape = equation.primitive.name, equation.invars[position].aval.shape
    if name == "scan":
        return [0] if position in jaxprs.loop_operands(equation).scanned else []
    if name == "unstack":
        return [equation.params["axis"]]
    if name in _TAKE_APART and position == 0:
        return [axis for axis, size in enumerate(equation.outvars[0].aval.shape) if size == 1 < shape[axis]]
    if name == "dot_general":  # the axes that a `vmap` or an einsum adds to a matrix
        contracted, batch = (pair[position] for pair in equation.params["dimension_numbers"])
        axes = batch or ([] if 0 in contracted else [0])
        return axes if len(shape) - len(axes) >= 2 else []
    return [0] if name == "ragged_dot_general" and position == 1 and len(shape) == 3 else []


def _result_view(equation: Any, operands: Sequence[_View | None], result: Any) -> _View | None:
    name, first = equation.primitive.name, operands[0]
    if first and name == "transpose":
        return first._replace(axes=tuple(first.axes[axis] for axis in equation.params["permutation"]))
    if first and name in ("squeeze", "unstack"):
        dropped = equation.params["dimensions"] if name == "squeeze" else [equation.params["axis"]]
        return first._replace(axes=tuple(x for axis, x in enumerate(first.axes) if axis not in dropped))
    if name in _TAKE_APART:
        return first
    alike = (
        view for view, x in zip(operands, equation.invars, strict=True) if view and x.aval.shape == result.aval.shape
    )
    return next(alike, None) if name in primitives.CHEAP and name != "gather" else None
