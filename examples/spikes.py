"""A denoising CNN in bfloat16 meets three batches whose pixels were never divided by 255. Nothing overflows."""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_sample_image

import lossscale as ls

SIZE, BATCH, STEPS, NOISE = 16, 16, 500, 0.1
CORRUPTED = (40, 170, 300)
AMP = ls.mixed_precision("mixed_bfloat16")


class Denoiser(nn.Module):
    @nn.compact
    def __call__(self, noisy):
        x = noisy
        for _ in range(3):
            x = nn.gelu(nn.Conv(16, (3, 3))(x))
        return noisy - nn.Conv(3, (3, 3))(x)


def loss_fn(params, noisy, clean):
    return jnp.mean((Denoiser().apply(params, noisy) - clean) ** 2)


def crops(image, rng, count):
    rows, columns = (rng.integers(0, length - SIZE, count) for length in image.shape[:2])
    clean = np.stack([image[y : y + SIZE, x : x + SIZE] for y, x in zip(rows, columns, strict=True)])
    return clean + NOISE * rng.standard_normal(clean.shape, np.float32), clean


def train(spikes, corrupted, seed):
    """Returns the loss on the photograph's held-out right edge, and how many steps were skipped."""
    image, rng = load_sample_image("china.jpg").astype(np.float32) / 255 - 0.5, np.random.default_rng(seed)
    held_out = crops(image[:, 540:], rng, 256)
    params = jax.jit(Denoiser().init)(jax.random.key(seed), held_out[0][:1])
    tx = AMP.wrap_optimizer(optax.adam(optax.cosine_decay_schedule(5e-3, STEPS)), spikes=spikes)
    opt_state = tx.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, opt_state, noisy, clean):
        loss, grads = AMP.value_and_grad(loss_fn, opt_state)(params, noisy, clean)
        return ls.apply_gradients(tx, grads, opt_state, params, value=loss)

    for step in range(STEPS):
        batch = crops(image[:, :540], rng, BATCH)
        params, opt_state = train_step(params, opt_state, *(x * (255 if step in corrupted else 1) for x in batch))
    return float(jax.jit(loss_fn)(params, *held_out)), int(ls.stats(opt_state).skipped_steps)


def main(argv=None):
    """Returns each run's held-out loss and skipped steps."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args(argv).seed
    runs = {
        "clean data, with the rule": train(ls.SpikeRule(), (), seed),
        "corrupted, with the rule": train(ls.SpikeRule(), CORRUPTED, seed),
        "corrupted, without it": train(None, CORRUPTED, seed),
    }
    for name, (loss, skipped) in runs.items():
        print(f"{name:26} held-out loss {loss:.6f}, {skipped} steps skipped")
    return runs


if __name__ == "__main__":
    main()
