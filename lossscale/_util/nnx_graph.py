"""Carrying NNX objects, which are mutable and may share parts, through a transformation."""

import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from lossscale._util.trees import PyTree, Remainder, is_nnx_variable, take_leaves


def _nnx() -> Any:
    return sys.modules["flax.nnx"]


def is_node(value: Any) -> bool:
    """An NNX module, variable or other graph node."""
    return "flax.nnx" in sys.modules and (is_nnx_variable(value) or _nnx().graph.is_graph_node(value))


def nodes_in(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_node) if is_node(leaf)]


def is_diff_state(argnum: Any) -> bool:
    return "flax.nnx" in sys.modules and isinstance(argnum, _nnx().DiffState)


def is_optimizer(value: Any) -> bool:
    return "flax.nnx" in sys.modules and isinstance(value, _nnx().Optimizer)


def optimizer_inputs(optimizer: Any, grads: Sequence[PyTree]) -> tuple[PyTree, list[PyTree]]:
    """What an `nnx.Optimizer` gives its optax transformation: its state, and its part of each module's gradients."""
    nnx = _nnx()
    parts = [nnx.state(tree, optimizer.wrt, graph=True) for tree in grads if isinstance(tree, nnx.State)]
    return nnx.as_pure(optimizer.opt_state), nnx.as_pure(parts)


def is_parameter(value: Any) -> bool:
    return is_nnx_variable(value) and isinstance(value, _nnx().Param)


def is_statistic(value: Any) -> bool:
    return is_nnx_variable(value) and isinstance(value, _nnx().BatchStat)


def walk(node: Any) -> Iterator[tuple[str, Any]]:
    """Everything under a node, each once, with its path."""
    for path, value in _nnx().iter_graph(node, graph=True):
        yield "/".join(map(str, path)), value


def value_and_grad(fn: Callable[..., Any], argnums: Sequence[Any]) -> Callable[..., Any]:
    return _nnx().value_and_grad(fn, argnums=argnums, has_aux=True, graph=True, graph_updates=True)


def snapshot_statistics(nodes: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each batch statistic with its present value."""
    return [(variable, stored_value(variable)) for _, variable in walk(nodes) if is_statistic(variable)]


def _holds_ref(variable: Any) -> bool:
    return is_nnx_variable(variable) and isinstance(variable.get_raw_value(), jax.Ref)


def stored_value(variable: Any) -> Any:
    """A variable's value, without its hooks. A Ref gives a new array each time."""
    return variable.get_raw_value()[...] if _holds_ref(variable) else variable.get_raw_value()


def store_value(variable: Any, value: Any) -> None:
    if _holds_ref(variable):
        variable.get_raw_value()[...] = value
    else:
        variable.set_raw_value(value)


def share_refs(originals: Sequence[Any], copies: Sequence[Any]) -> None:
    """Makes each copy write into the Refs of its original. NNX gives a copy new ones, and never reads them back."""
    refs = {path: x.get_raw_value() for path, x in walk(originals) if _holds_ref(x)} if originals else {}
    for path, variable in walk(copies) if refs else ():
        if path in refs:
            variable.set_raw_value(refs[path])


def clone(tree: PyTree) -> PyTree:
    """`tree` with copies of its NNX objects, which share arrays with the originals."""
    nodes, remainder = _take_nodes(tree)
    return remainder.fill(_nnx().clone(nodes, graph=True)) if nodes else tree


class Carrier:
    """Lends copies of a call's NNX objects to a trace, and brings their changes back.

    NNX forbids changing an object inside a trace that began after the object was made.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        captured, self._rebuild = _captured_nodes(fn)
        self._operands = [*captured, *args, *kwargs.values()]
        self._captured_count, self._keywords = len(captured), list(kwargs)
        # Only operands that hold a node are rebuilt, so the others keep their identity.
        self._holders = {i: x for i, x in enumerate(self._operands) if nodes_in(x)}
        self._nodes, self._remainder = _take_nodes(self._holders)
        self._copies: list[Any] = []

    def lend(self, *, with_same_refs: bool = True) -> tuple[Callable[..., Any], list[Any], dict[str, Any], list[Any]]:
        """Inside the trace: the function, its arguments and keywords on copies, and all its operands.

        Without `with_same_refs`, what the call writes into a Ref is lost.
        """
        self._copies = clone(self._nodes)
        if with_same_refs:
            share_refs(self._nodes, self._copies)
        copied = self._remainder.fill(self._copies)
        operands = [copied.get(i, x) for i, x in enumerate(self._operands)]
        first_keyword = len(operands) - len(self._keywords)
        fn = self._rebuild(operands[: self._captured_count])
        kwargs = dict(zip(self._keywords, operands[first_keyword:], strict=True))
        return fn, operands[self._captured_count : first_keyword], kwargs, operands

    def changes(self) -> PyTree:
        """Inside the trace, after the call: the variables that it wrote or added."""
        if not self._nodes:
            return None
        nnx = _nnx()
        before = dict(nnx.to_flat_state(nnx.state(self._nodes, graph=True)))
        after = nnx.to_flat_state(nnx.state(self._copies, graph=True))
        return nnx.from_flat_state([(path, x) for path, x in after if not _same_arrays(x, before.get(path))])

    def write_back(self, changes: PyTree) -> None:
        if changes:
            _nnx().update(self._nodes, changes)


def _take_nodes(tree: PyTree) -> tuple[list[Any], Remainder]:
    return take_leaves(tree, is_node, is_leaf=is_node)


def _same_arrays(first: PyTree, second: PyTree) -> bool:
    return [*map(id, jax.tree.leaves(first))] == [*map(id, jax.tree.leaves(second))]


def _captured_nodes(fn: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """What `fn` is, is bound to or closes over that may hold NNX objects, and how to swap those."""
    if is_node(fn):
        return [fn], lambda swapped: swapped[0]
    if isinstance(fn, types.MethodType) and is_node(fn.__self__):
        return [fn.__self__], lambda swapped: types.MethodType(fn.__func__, swapped[0])
    if type(fn) is functools.partial:
        inner, rebuild = _captured_nodes(fn.func)

        def rebuild_partial(swapped: Sequence[Any]) -> Any:
            keywords, *rest = swapped
            args, captured = rest[: len(fn.args)], rest[len(fn.args) :]
            return functools.partial(rebuild(captured), *args, **keywords)

        return [fn.keywords, *fn.args, *inner], rebuild_partial
    closure = (fn.__closure__ or ()) if isinstance(fn, types.FunctionType) else ()
    cells = {index: cell.cell_contents for index, cell in enumerate(closure) if _holds_node(cell)}

    def rebuild_closure(swapped: Sequence[Any]) -> Any:
        if not cells:
            return fn
        new_cells = dict(zip(cells, map(types.CellType, swapped), strict=True))
        new_closure = tuple(new_cells.get(index, cell) for index, cell in enumerate(closure))
        rebuilt = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, new_closure)
        rebuilt.__kwdefaults__ = fn.__kwdefaults__
        return rebuilt

    return list(cells.values()), rebuild_closure


def _holds_node(cell: types.CellType) -> bool:
    try:
        return is_node(cell.cell_contents)
    except ValueError:  # the enclosing function has not set it yet
        return False
