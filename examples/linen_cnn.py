"""A linen CNN with BatchNorm in float16. Run it twice with one --checkpoints folder and more --steps to resume."""

import functools

import flax.linen as nn
import jax
import optax
import orbax.checkpoint as ocp

import lossscale as ls
from examples import digits


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for features in (16, 32):
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Conv(features, (3, 3))(x))
            x = nn.avg_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


@functools.partial(jax.jit, donate_argnums=1)
def train_step(amp, state, images, labels):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, changed = state.apply_fn(variables, images, train=True, mutable="batch_stats")
        return digits.cross_entropy(logits, labels), changed["batch_stats"]

    (loss, batch_stats), grads = amp.value_and_grad(loss_fn, state, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=batch_stats, value=loss)


def main(argv=None):
    options = digits.cnn_parser(__doc__).parse_args(argv)
    train, (test_images, test_labels) = digits.load()

    amp = ls.mixed_precision(options.policy)
    variables = CNN().init(jax.random.key(0), test_images[:1], train=False)
    tx = amp.wrap_optimizer(optax.adam(optax.exponential_decay(1e-2, 100, 0.4)))
    state = ls.linen.TrainState.create(apply_fn=CNN().apply, tx=tx, **variables)

    manager = options.checkpoints and ocp.CheckpointManager(options.checkpoints.resolve())
    if manager and manager.latest_step() is not None:
        state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
        print(f"resumed at step {state.step}")
    for step in range(int(state.step), options.steps):
        state = train_step(amp, state, *digits.batch(train, step, spoil=options.spoil))
    if manager:
        manager.save(int(state.step), args=ocp.args.StandardSave(state))
        manager.close()

    print(ls.stats(state))
    logits = CNN().apply({"params": state.params, "batch_stats": state.batch_stats}, test_images, train=False)
    return digits.evaluate(logits, test_labels)


if __name__ == "__main__":
    main()
