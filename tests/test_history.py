import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import lossscale as ls

TX = ls.with_loss_scale(optax.sgd(1), ls.dynamic(8))
GRADIENTS = jnp.array([1, jnp.inf, 1, jnp.nan])


def step(state, gradient):
    state = TX.update(gradient, state)[1]
    return state, ls.stats(state)


def test_records_survive_donation_and_need_no_transfer():
    history, state, donating = ls.History(), TX.init(0.0), jax.jit(lambda *args: step(*args)[0], donate_argnums=0)
    for gradient in GRADIENTS:
        state = donating(state, gradient)
        with jax.transfer_guard("disallow_explicit"):
            history.record(state, loss=gradient)
    np.testing.assert_array_equal(history.to_dict()["loss_scale"], [8, 4, 4, 2])
    np.testing.assert_array_equal(history.to_dict()["loss"], GRADIENTS)


def test_takes_the_stacked_stats_of_a_scan_and_plots_them():
    history, state = ls.History(), TX.init(0.0)
    for loss in (jnp.arange(4.0), None):
        state, stacked = jax.lax.scan(step, state, GRADIENTS)
        history.record(stacked, loss=loss)
    figure = history.plot()
    loss_axes, scale_axes, skip_axes = figure.axes
    assert (len(history), loss_axes.lines[0].get_ydata()[3], skip_axes.lines[0].get_ydata()[-1]) == (8, 3, 4)
    assert scale_axes.lines[1].get_xdata().tolist() == [2, 4, 6, 8]
    pyplot.close(figure)


def test_copies_on_several_devices_count_once():
    history = ls.History()
    history.record(jax.pmap(lambda gradient: step(TX.init(0.0), gradient)[0])(jnp.ones(4)), loss=jnp.ones(4))
    assert history.to_dict()["step"].tolist() == [1]


def test_bad_use():
    history, state = ls.History(), TX.init(0.0)
    with pytest.raises(ValueError, match="empty"):
        history.plot()
    with pytest.raises(ValueError, match="loss must be a scalar"):
        history.record(state, loss=jnp.ones(3))
    with pytest.raises(TypeError, match=r"Return lossscale\.stats"):
        jax.jit(history.record)(state)
    assert (len(history), repr(history)) == (0, "History(0 records)")
