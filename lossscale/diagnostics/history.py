"""A record of a run's scale, loss and skipped steps."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lossscale._util.checks import describe
from lossscale._util.trees import has_tracer, is_numeric
from lossscale.diagnostics._show import plots
from lossscale.scalers import readable
from lossscale.state import Stats, on_host, stats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Columns = dict[str, Any]

# An array costs about 2 kB however small it is, so records share arrays of up to this many values.
_PAGE_VALUES = 512
_NAMES = ("step", "loss", *Stats._fields)


class History:
    """Collects `stats` during training without waiting for the device.

    Stats that a `vmap` stacked are kept as separate runs. Those that a `pmap` copied to each device count once.

    Examples:
        >>> import optax
        >>> from lossscale import with_loss_scale
        >>> tx, history = with_loss_scale(optax.sgd(0.1)), History()
        >>> state = tx.init(jnp.ones(1))
        >>> for gradient in (1.0, jnp.inf):
        ...     _, state = tx.update(jnp.full(1, gradient), state)
        ...     history.record(state, loss=0.5)
        >>> history
        History(2 records, 1 of 2 steps skipped, loss_scale=16384)
    """

    def __init__(self) -> None:
        self._pages: list[_Page] = []

    def record(self, source: Any, loss: ArrayLike | None = None) -> None:
        """Notes the state after a step. Call it outside `jit`, after every step or only after some.

        Args:
            source: An optimizer state, a `TrainState`, an `nnx.Optimizer`, or their `stats`, which a
                `scan` or a `vmap` may have stacked.
            loss: The step's loss, or one for each stacked step and run.
        """
        current = source if isinstance(source, Stats) else stats(source)
        if has_tracer((current, loss)):
            raise TypeError(
                "History.record needs concrete values but they are being traced. "
                "Return lossscale.stats(opt_state) from the jitted step or the scan, and record that."
            )
        shape = np.shape(current.loss_scale)
        if loss is not None and (not is_numeric(loss) or np.shape(loss) != shape):
            wanted = f"an array of shape {list(shape)}, one for each stacked step" if shape else "a scalar"
            raise ValueError(f"loss must be {wanted}, got {describe(loss)}.")
        self._add({**current._asdict(), "loss": loss})

    def _add(self, record: Columns) -> None:
        layout = _layout(record)
        if not self._pages or not self._pages[-1].has_room_for(layout):
            self._pages.append(_Page.blank(layout, record))
        self._pages[-1].write(record)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled a list of records."""
        self._pages = state.get("_pages", [])
        for current, loss in state.get("_records", ()):
            self._add({**current._asdict(), "loss": loss})

    def __len__(self) -> int:
        return self.to_dict()["step"].shape[-1]

    def to_dict(self) -> dict[str, np.ndarray]:
        """Brings the records to the host.

        Returns:
            NumPy columns named "step", "loss" (NaN where none was given) and after the fields of `Stats`.
            The last axis counts the steps; any axes before it are the runs of a `vmap`.
        """
        parts = [page.read() for page in self._pages]
        if not parts:
            return {name: np.zeros(0) for name in _NAMES}
        run_shapes = {part["step"].shape[:-1] for part in parts}
        if len(run_shapes) > 1:
            raise ValueError(
                f"The records hold different numbers of runs, of shapes {sorted(map(list, run_shapes))}. "
                "Use one History for each set of runs."
            )
        columns = {name: np.concatenate([part[name] for part in parts], -1) for name in _NAMES}
        runs = columns["step"].shape[:-1]
        if runs and all(page.may_hold_copies(math.prod(runs)) for page in self._pages) and _agree(columns):
            return {name: column[(0,) * len(runs)] for name, column in columns.items()}
        return columns

    def plot(self) -> "Figure":
        """Draws the loss, the scale and the skipped steps, with a line for each run.

        Returns:
            A matplotlib figure.
        """
        if not self._pages:
            raise ValueError("The history is empty. Call history.record(opt_state, loss=loss) after each step.")
        return plots.training({name: x.reshape(-1, x.shape[-1]) for name, x in self.to_dict().items()})

    def __repr__(self) -> str:
        if not self._pages:
            return "History(0 records)"
        columns = self.to_dict()
        steps, skipped, scale = (columns[name][..., -1] for name in ("step", "skipped_steps", "loss_scale"))
        records = f"{columns['step'].shape[-1]} records"
        if steps.ndim:
            return f"History({steps.size} runs of {records}, up to {skipped.max()} of {steps.max()} steps skipped)"
        return f"History({records}, {skipped} of {steps} steps skipped, loss_scale={readable(scale)})"


def _layout(record: Columns) -> Hashable:
    """Equal for records that can share a page."""
    on_device = tuple((name, x.dtype, hash(x.sharding)) for name, x in record.items() if isinstance(x, jax.Array))
    return np.shape(record["loss_scale"]), on_device


@dataclasses.dataclass
class _Page:
    """Records of one layout along the last axis of shared arrays, each kept where it came from."""

    layout: Hashable
    capacity: int
    on_device: dict[str, tuple[jax.Array, jax.Array]]  # each column with its next free place
    on_host: dict[str, np.ndarray]
    length: int = 0

    @classmethod
    def blank(cls, layout: Hashable, record: Columns) -> "_Page":
        shape = np.shape(record["loss_scale"])
        capacity = max(1, _PAGE_VALUES // max(1, math.prod(shape)))
        on_device = {name: _blank_column(x, capacity) for name, x in record.items() if isinstance(x, jax.Array)}
        dtypes = {x: float if x == "loss" else np.asarray(record[x]).dtype for x in record if x not in on_device}
        on_host = {name: np.zeros((*shape, capacity), dtype) for name, dtype in dtypes.items()}
        return cls(layout, capacity, on_device, on_host)

    def has_room_for(self, layout: Hashable) -> bool:
        return self.length < self.capacity and self.layout == layout

    def write(self, record: Columns) -> None:
        # A copy, since the next step may donate the state. The loss may be on other devices than the state.
        for names in (Stats._fields, ("loss",)):
            if columns := {name: self.on_device[name] for name in names if name in self.on_device}:
                self.on_device.update(_write(columns, {name: record[name] for name in columns}))
        for name, column in self.on_host.items():
            column[..., self.length] = np.nan if record[name] is None else record[name]
        self.length += 1

    def read(self) -> dict[str, np.ndarray]:
        """The columns, with the runs' axes first and then one axis of steps."""
        arrays = {**self.on_host, **{name: on_host(column) for name, (column, _) in self.on_device.items()}}
        columns = {name: array[..., : self.length] for name, array in arrays.items()}
        steps = columns["step"] = columns["applied_steps"].astype(np.int64) + columns["skipped_steps"]
        columns["loss"] = columns["loss"].astype(float)
        step_axes = [axis for axis in range(steps.ndim - 1) if _counts_steps(steps, axis)]
        run_axes = [axis for axis in range(steps.ndim - 1) if axis not in step_axes]
        order, runs = (*run_axes, steps.ndim - 1, *step_axes), [steps.shape[axis] for axis in run_axes]
        return {name: column.transpose(order).reshape(*runs, -1) for name, column in columns.items()}

    def may_hold_copies(self, runs: int) -> bool:
        """Whether the runs may be a `pmap`'s copies of one, which have a device each or have left their devices."""
        if "loss_scale" in self.on_host:
            losses = self.read()["loss"].reshape(runs, -1)
            return np.array_equal(losses, np.broadcast_to(losses[0], losses.shape), equal_nan=True)
        column, _ = self.on_device["loss_scale"]
        return len(column.addressable_shards) == runs and not column.is_fully_replicated


@functools.partial(jax.jit, static_argnums=1)
def _blank_column(value: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Made from the value, so that it is on the same devices."""
    return jnp.repeat(value[..., None], capacity, -1), jnp.zeros((), jnp.int32)


@functools.partial(jax.jit, donate_argnums=0)
def _write(columns: Columns, record: Columns) -> Columns:
    return {
        name: (jax.lax.dynamic_update_index_in_dim(column, record[name], place, -1), place + 1)
        for name, (column, place) in columns.items()
    }


def _counts_steps(steps: np.ndarray, axis: int) -> bool:
    """Whether a `scan` made this axis. Along that of a `vmap` or a `pmap`, all have taken as many steps."""
    increases = np.diff(steps, axis=axis)
    return increases.size == 0 or bool((increases >= 0).all() and increases.any())


def _agree(columns: Columns) -> bool:
    runs = [columns[name].reshape(-1, columns[name].shape[-1]) for name in Stats._fields]
    return all((column == column[0]).all() for column in runs)
