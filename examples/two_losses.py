"""Two losses under one scale: cross-entropy, and a penalty on its gradient with respect to the images."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import lossscale as ls
from examples import digits

MODEL = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(64), nn.gelu, nn.Dense(10)])


def classification_loss(params, images, labels):
    return digits.cross_entropy(MODEL.apply(params, images), labels)


def main(argv=None):
    parser = digits.parser(__doc__)
    parser.add_argument("--penalty", type=float, default=0.1, help="the weight of the gradient penalty")
    options = parser.parse_args(argv)
    train, (test_images, test_labels) = digits.load()
    amp = ls.mixed_precision(options.policy)
    params = MODEL.init(jax.random.key(0), test_images[:1])
    tx = amp.wrap_optimizer(optax.adam(1e-2))
    opt_state = tx.init(params)

    @jax.jit
    def train_step(params, opt_state, images, labels):
        def total_loss(params):
            # The inner gradient comes back unscaled, so it enters the penalty as it would in float32.
            loss, slopes = amp.value_and_grad(classification_loss, opt_state, argnums=1)(params, images, labels)
            penalty = len(images) * jnp.sum(slopes**2)
            return loss + options.penalty * penalty, penalty

        grads, penalty = ls.grad(total_loss, opt_state, has_aux=True)(params)
        # No value= here: the inner gradient can overflow the total loss, and that calls for a lower scale.
        return *ls.apply_gradients(tx, grads, opt_state, params), penalty

    for step in range(options.steps):
        params, opt_state, penalty = train_step(params, opt_state, *digits.batch(train, step))
        if step % 50 == 49:
            print(f"step {step + 1}: penalty {penalty:.4f}")
    print(ls.stats(opt_state))
    return digits.evaluate(MODEL.apply(params, test_images), test_labels)


if __name__ == "__main__":
    main()
