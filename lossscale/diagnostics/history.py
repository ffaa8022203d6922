"""A record of a run's scale, loss and skipped steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lossscale._checks import describe
from lossscale._trees import has_tracer, is_numeric
from lossscale.diagnostics import plots
from lossscale.scalers import readable
from lossscale.state import Stats, on_host, stats

# The next step may donate the state, and with it the arrays that `stats` returns.
_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


class History:
    """Collects `stats` during training without waiting for the device.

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
        self._records: list[tuple[Stats, Any]] = []

    def record(self, source: Any, loss: Any = None) -> None:
        """Notes the state after a step. Call it outside `jit`, after every step or only after some.

        Args:
            source: An optimizer state, a `TrainState`, an `nnx.Optimizer`, or their `stats`, which a
                `scan` may have stacked.
            loss: The step's loss, or one for each stacked step.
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
        self._records.append((_copy(current), _copy(loss) if isinstance(loss, jax.Array) else loss))

    def __len__(self) -> int:
        return len(self.to_dict()["step"])

    def to_dict(self) -> dict[str, np.ndarray]:
        """NumPy columns: "step", "loss" (NaN where none was given) and the fields of `stats`."""
        parts = [_columns(*record) for record in self._records]
        names = ("step", "loss", *Stats._fields)
        return {name: np.concatenate([x[name] for x in parts]) if parts else np.zeros(0) for name in names}

    def plot(self) -> Any:
        """A matplotlib figure of the loss, the scale and the skipped steps."""
        if not self._records:
            raise ValueError("The history is empty. Call history.record(opt_state, loss=loss) after each step.")
        return plots.training(self.to_dict())

    def __repr__(self) -> str:
        if not self._records:
            return "History(0 records)"
        last = {name: column[-1] for name, column in _columns(*self._records[-1]).items()}
        return (
            f"History({len(self)} records, {last['skipped_steps']} of {last['step']} steps skipped, "
            f"loss_scale={readable(last['loss_scale'])})"
        )


def _columns(record: Stats, loss: Any) -> dict[str, np.ndarray]:
    columns = {name: on_host(array).ravel() for name, array in record._asdict().items()}
    steps = columns["step"] = columns["applied_steps"].astype(np.int64) + columns["skipped_steps"]
    columns["loss"] = np.full(len(steps), np.nan) if loss is None else on_host(loss).ravel().astype(float)
    # Under pmap every device holds a copy of each step.
    _, first = np.unique(steps, return_index=True)
    return {name: column[first] for name, column in columns.items()}
