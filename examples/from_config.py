"""Train from a YAML recipe with three scopes: a backbone, a head, and a centre loss with parameters of its own."""

import argparse
from pathlib import Path

import jax.numpy as jnp
from flax import nnx

import lossscale as ls
from examples import digits
from lossscale.config import ConfigError, build_mixed_precision, build_optimizer, load_config

BATCH, FEATURES = 64, 32


class CenterLoss(nnx.Module):
    def __init__(self):
        self.centers = nnx.Param(jnp.zeros((10, FEATURES)))

    def __call__(self, features, labels):
        return jnp.mean(jnp.sum((features - self.centers[labels]) ** 2, axis=-1))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.backbone = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Linear(128, FEATURES, rngs=rngs))
        self.head = nnx.Linear(FEATURES, 10, rngs=rngs)
        self.center_loss = CenterLoss()

    def __call__(self, images):
        features = self.backbone(images.reshape(len(images), -1))
        return features, self.head(features)


def loss_fn(model, images, labels):
    features, logits = model(images)
    return digits.cross_entropy(logits, labels) + 0.01 * model.center_loss(features, labels)


@nnx.jit
def train_step(amp, model, optimizer, images, labels):
    loss, grads = amp.value_and_grad(loss_fn, optimizer)(model, images, labels)
    optimizer.update(model, grads, value=loss)
    return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", type=Path, default=Path(__file__).with_name("recipe.yaml"))
    model, steps_per_epoch = Model(nnx.Rngs(0)), digits.TRAINING_IMAGES // BATCH
    try:
        config = load_config(parser.parse_args(argv).recipe)
        epochs = (config.get("Global") or {}).get("epochs", 12)
        tx, schedules = build_optimizer(config, epochs, steps_per_epoch, model)
        amp = build_mixed_precision(config)
    except (OSError, ConfigError) as error:
        parser.error(str(error))
    optimizer = ls.nnx.Optimizer(model, amp.wrap_optimizer(tx), wrt=nnx.Param)

    train, (test_images, test_labels) = digits.load()
    for epoch in range(int(epochs)):
        for step in range(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch):
            loss = train_step(amp, model, optimizer, *digits.batch(train, step, BATCH))
        applied = ls.stats(optimizer).applied_steps
        rates = ", ".join(f"{scope} {schedule(applied):.2g}" for scope, schedule in schedules.items())
        print(f"epoch {epoch + 1}: loss {loss:.4f}; rates: {rates}")
    return digits.evaluate(model(test_images)[1], test_labels)


if __name__ == "__main__":
    main()
