"""`autocast`: mixed precision for a function that was written in float32."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from lossscale._checks import check_callable, describe, switch_setting
from lossscale._nnx_graph import Carrier, is_node
from lossscale._trees import PyTree, is_inexact, is_narrow, path_name, take_leaves, trace
from lossscale.casting import lines, paths, regions
from lossscale.casting.interpreter import Findings, Interpreter
from lossscale.casting.levels import LEVELS
from lossscale.casting.policy import Policy, get_policy, is_statistic_path
from lossscale.casting.regions import Region, Selector
from lossscale.frameworks.tracker import ModuleTracker, remove_stamps

Selectors = Selector | Iterable[Selector]


def autocast(
    fn: Callable[..., Any],
    policy: str | Policy = "mixed_float16",
    *,
    level: str = "O1",
    allow: Selectors = (),
    deny: Selectors = (),
    enabled: bool = True,
    recompute: bool = True,
) -> Callable[..., Any]:
    """Runs parts of `fn` in the policy's compute dtype. Parameters and their gradients stay float32.

    `fn` is traced, as by `jit`, except that arguments which are not traced already stay concrete.
    Results keep their dtypes unless the policy's output dtype is other than float32.

    Args:
        fn: Any JAX function, or an NNX or Equinox module.
        policy: A `Policy`, or a name for `get_policy`.
        level: "O0" narrows nothing. "O1" narrows matmuls and convolutions. "O2" narrows all but
            normalisation layers and range-sensitive operations. "O3" narrows those too.
        allow: Module classes, paths or globs. At O1, only these are narrowed, by the rules of O2.
            A normalisation layer is narrowed if it is named itself.
        deny: Module classes, paths, globs or lines such as "model.py:42" that stay float32 at every level.
        enabled: False runs `fn` as it is.
        recompute: The backward pass recomputes the float32 operations between matmuls, so that it keeps
            mostly half-precision tensors. False spends memory to save that work.

    Examples:
        >>> x = jnp.full((2, 2), 1 + 2.0**-12)
        >>> autocast(jnp.matmul)(x, x)
        Array([[2., 2.],
               [2., 2.]], dtype=float32)
    """
    return Autocast.of(policy, level, allow, deny, enabled, recompute).wrap(fn)


@dataclasses.dataclass(frozen=True)
class Autocast:
    """The checked settings of `autocast`."""

    policy: Policy
    level: str
    allow: tuple[Selector, ...]
    deny: tuple[Selector, ...]
    enabled: bool
    recompute: bool

    @classmethod
    def of(cls, policy: Any, level: Any, allow: Any, deny: Any, enabled: Any, recompute: Any) -> "Autocast":
        if not isinstance(level, str) or level.upper() not in LEVELS:
            raise ValueError(f"Unknown level {level!r}. Use one of {list(LEVELS)}, with the letter O.")
        return cls(
            get_policy(policy),
            level.upper(),
            _selectors("allow", allow),
            _selectors("deny", deny),
            switch_setting("enabled", enabled),
            switch_setting("recompute", recompute),
        )

    @property
    def narrows(self) -> bool:
        return self.enabled and self.level != "O0" and is_narrow(self.policy.compute_dtype)

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        check_callable(fn)

        @functools.wraps(fn, updated=())
        def autocast_fn(*args: Any, **kwargs: Any) -> Any:
            if self.narrows and not regions.inside_full_precision():
                return self.call(fn, args, kwargs)
            with jax.named_scope(regions.DecidedScope("float32")):
                return fn(*args, **kwargs)

        return autocast_fn

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any, *, locate: bool = False, quiet: bool = False) -> Any:
        """One autocast call. `locate` gives every equation its module path and line; `quiet` turns warnings off."""
        enclosing = Region().enter(source_info_util.current_name_stack())
        region = Region(self.allow, enclosing.deny, denied=enclosing.denied)
        selectors = (*self.allow, *self.deny)
        needs_paths = locate or any(isinstance(selector, str) for selector in selectors)
        needs_modules = needs_paths or bool(selectors or enclosing.deny) or LEVELS[self.level].usual.beyond_matmuls
        carrier = Carrier(fn, tuple(map(_without_numpy, args)), {k: _without_numpy(x) for k, x in kwargs.items()})
        tracker = ModuleTracker()
        tracking: Callable[[], Any] = tracker.tracking if needs_modules else contextlib.nullcontext

        def traced_call() -> tuple[PyTree, PyTree]:
            lent_fn, lent_args, lent_kwargs, operands = carrier.lend()
            if needs_paths:
                tracker.learn(operands, stamp=True)
            deny_scope = jax.named_scope(regions.DenyScope.of(self.deny)) if self.deny else contextlib.nullcontext()
            with tracking(), deny_scope:
                result = lent_fn(*lent_args, **lent_kwargs)
            if needs_paths:
                remove_stamps(result)
            return result, carrier.changes()

        program, remainder = trace(traced_call)
        findings = Findings()
        dtype = self.policy.compute_dtype
        interpreter = Interpreter(
            dtype, LEVELS[self.level], region, self.recompute, tracking, findings, exact_lines=locate
        )
        with jax.named_scope(regions.DecidedScope("autocast")):
            arrays = interpreter.run(program, statistics=_statistic_positions(remainder))
        result, changes = remainder.fill(arrays)
        carrier.write_back(changes)
        if not region.denied and not quiet:
            self._warn(findings)
            if needs_paths:
                self._warn_of_unmatched(program.jaxpr, tracker.called_paths)
        return result if self.policy.output_dtype == jnp.float32 else self.policy.cast_to_output(result)

    def _warn_of_unmatched(self, jaxpr: Any, called_paths: set[str]) -> None:
        found = called_paths | regions.paths_in(jaxpr, Region())
        paths.warn_unmatched("allow", self.allow, found, stacklevel=4)
        paths.warn_unmatched("deny", [x for x in self.deny if not lines.is_line(x)], found, stacklevel=4)
        for selector in self.deny:
            if lines.is_line(selector) and not any(lines.names_line(str(selector), x) for x in lines.lines_in(jaxpr)):
                warnings.warn(
                    f"deny={selector!r} matched nothing: no operation comes from that line. "
                    "If the code has moved, mark it with lossscale.full_precision() instead.",
                    stacklevel=4,
                )

    def _warn(self, findings: Findings) -> None:
        precision = jax.default_matmul_precision.value
        if findings.opaque_calls:
            message = (
                "autocast cannot see inside an opaque primitive, which stays in float32. Turn off "
                "jax_remat3, jax_custom_jvp3 and jax_custom_vjp3, or call autocast inside that function."
            )
        elif findings.precise_matmuls and precision not in (None, "default", "bfloat16"):
            message = (
                f"autocast leaves matmuls in float32 while jax.default_matmul_precision is {precision!r}. "
                "Unset it, and mark what must be precise with lossscale.full_precision()."
            )
        elif not findings.narrowed:
            message = (
                f"autocast narrowed nothing to {self.policy.compute_dtype}: it found no float32 matmul or "
                "convolution that allow, deny, full_precision() and precision= leave to it. "
                "Wrap the function that calls the model, or pass enabled=False."
            )
        else:
            return
        warnings.warn(message, stacklevel=4)


def _without_numpy(operand: PyTree) -> PyTree:
    """NumPy would compute with its own floating arrays out of the trace's sight."""
    arrays, rest = take_leaves(operand, lambda x: isinstance(x, np.ndarray) and is_inexact(x), is_leaf=is_node)
    return rest.fill([jnp.asarray(array) for array in arrays]) if arrays else operand


def _selectors(name: str, selectors: Any) -> tuple[Selector, ...]:
    listed = paths.as_tuple(selectors)
    for selector in listed:
        if not isinstance(selector, str | type):
            raise TypeError(
                f"{name} takes module classes and paths such as 'encoder/*/attention', got "
                f"{describe(selector)}. Name an instance by its path; mark a function with full_precision()."
            )
    return listed


def _statistic_positions(remainder: Any) -> set[int]:
    """Which of a traced call's array results are stored state: linen's statistics or changed NNX variables."""
    in_order = jax.tree.leaves_with_path(remainder.structure.unflatten(range(len(remainder.leaves))))
    arrays = [path for path, index in in_order if remainder.leaves[index] is None]
    return {i for i, path in enumerate(arrays) if path[0].idx == 1 or is_statistic_path(path_name(path))}
