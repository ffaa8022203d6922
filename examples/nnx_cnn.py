"""An NNX CNN with BatchNorm in float16. Run it twice with one --checkpoints folder and more --steps to resume."""

import optax
import orbax.checkpoint as ocp
from flax import nnx

import lossscale as ls
from examples import digits


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.convs = nnx.List([nnx.Conv(1, 16, (3, 3), rngs=rngs), nnx.Conv(16, 32, (3, 3), rngs=rngs)])
        self.norms = nnx.List(nnx.BatchNorm(features, momentum=0.9, rngs=rngs) for features in (16, 32))
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.avg_pool(nnx.relu(norm(conv(x))), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


def loss_fn(model, images, labels):
    return digits.cross_entropy(model(images), labels)


@nnx.jit
def train_step(amp, model, optimizer, images, labels):
    loss, grads = amp.value_and_grad(loss_fn, optimizer)(model, images, labels)
    optimizer.update(model, grads, value=loss)


def main(argv=None):
    options = digits.cnn_parser(__doc__).parse_args(argv)
    train, (test_images, test_labels) = digits.load()

    amp = ls.mixed_precision(options.policy)
    model = CNN(nnx.Rngs(0))
    tx = amp.wrap_optimizer(optax.adam(optax.exponential_decay(1e-2, 100, 0.4)))
    optimizer = ls.nnx.Optimizer(model, tx, wrt=nnx.Param)
    run = nnx.Dict(model=model, optimizer=optimizer)

    manager = options.checkpoints and ocp.CheckpointManager(options.checkpoints.resolve())
    if manager and manager.latest_step() is not None:
        nnx.update(run, manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(nnx.state(run))))
        print(f"resumed at step {optimizer.step[...]}")
    for step in range(int(optimizer.step[...]), options.steps):
        train_step(amp, model, optimizer, *digits.batch(train, step, spoil=options.spoil))
    if manager:
        manager.save(int(optimizer.step[...]), args=ocp.args.StandardSave(nnx.state(run)))
        manager.close()

    print(ls.stats(optimizer))
    model.eval()
    return digits.evaluate(model(test_images), test_labels)


if __name__ == "__main__":
    main()
