"""Gradient accumulation over four micro-batches. One overflows and is dropped, and its window runs one longer."""

import flax.linen as nn
import jax
import optax

import lossscale as ls
from examples import digits

MODEL = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(64), nn.relu, nn.Dense(10)])


def loss_fn(params, images, labels):
    return digits.cross_entropy(MODEL.apply(params, images), labels)


def main(argv=None):
    options = digits.parser(__doc__, steps=800).parse_args(argv)
    train, (test_images, test_labels) = digits.load()
    amp = ls.mixed_precision(options.policy)
    params = MODEL.init(jax.random.key(0), test_images[:1])
    tx = amp.wrap_optimizer(optax.MultiSteps(optax.adam(1e-2), every_k_schedule=4))  # MultiSteps goes inside
    opt_state = tx.init(params)

    @jax.jit
    def micro_step(params, opt_state, images, labels):
        loss, grads = amp.value_and_grad(loss_fn, opt_state)(params, images, labels)
        return ls.apply_gradients(tx, grads, opt_state, params, value=loss)

    for step in range(options.steps):
        params, opt_state = micro_step(params, opt_state, *digits.batch(train, step, 16, spoil=options.steps // 2))
    print(f"{optax.tree.get(opt_state, 'gradient_step')} optimizer steps; micro-batches: {ls.stats(opt_state)}")
    return digits.evaluate(MODEL.apply(params, test_images), test_labels)


if __name__ == "__main__":
    main()
