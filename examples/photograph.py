"""A linear autoencoder for 4x4 patches of a photograph, whose gradients are too small for float16."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_sample_image

BATCH = 131_072  # the pixels of 32 images of 256x256
STEPS = 300


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, patches):
        code = nn.Dense(32, use_bias=False, name="encoder")(patches)
        return nn.Dense(48, use_bias=False, name="decoder")(code)


def loss_fn(params, patches):
    return jnp.mean((Autoencoder().apply(params, patches) - patches) ** 2)


def psnr(params, patches):
    return float(-10 * jnp.log10(loss_fn(params, patches)))


def optimizer(steps=STEPS):
    return optax.adam(optax.cosine_decay_schedule(3e-2, steps), b2=0.9)


def load_patches():
    """A training batch and held-out patches, from different bands of rows of scikit-learn's flower photograph."""
    image = load_sample_image("flower.jpg").astype(np.float32) / 255 - 0.5
    bands = image[: len(image) // 16 * 16].reshape(-1, 16, *image.shape[1:])
    patches = np.lib.stride_tricks.sliding_window_view(bands, (4, 4), axis=(1, 2))
    held_out = np.arange(len(bands)) % 5 == 2
    train = np.random.default_rng(0).permutation(patches[~held_out].reshape(-1, 48))[:BATCH]
    return jnp.asarray(train), jnp.asarray(patches[held_out].reshape(-1, 48))


def load_pixels(count):
    """The coordinates and the colours of some pixels of the same photograph."""
    image = load_sample_image("flower.jpg").astype(np.float32) / 255 - 0.5
    coordinates = np.random.default_rng(0).integers(0, image.shape[:2], (count, 2))
    return jnp.asarray(coordinates, jnp.float32), jnp.asarray(image[coordinates[:, 0], coordinates[:, 1]])
