"""Reading and replaying traced programs, in the ways that hold on every supported JAX version."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core, source_info_util


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, those of nested jaxprs included."""
    for equation in jaxpr.eqns:
        yield equation
        yield from nested_equations(equation)


def nested_equations(equation: Any) -> Iterator[Any]:
    for body in bodies(equation):
        yield from equations(body)


def bodies(equation: Any) -> Iterator[Any]:
    return core.jaxprs_in_params(equation.params)


def open_up(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Open and closed jaxprs are two classes in JAX 0.10 and one in 0.12."""
    return (program.jaxpr, program.consts) if isinstance(program, core.ClosedJaxpr) else (program, ())


def read(values: dict[Any, Any], atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def source_context(source: Any, scopes: slice = slice(None)) -> Any:
    """A context in which new equations take the line of `source` and that part of its scopes."""
    name_stack = source_info_util.current_name_stack() + source.name_stack[scopes]
    return source_info_util.user_context(source.traceback, name_stack=name_stack)


def bind(equation: Any, inputs: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Runs an equation on new inputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params({**equation.params, **changed_params}))
    return list(results) if primitive.multiple_results else [results]
