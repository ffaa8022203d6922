"""The models and parameter trees that the benchmarks run."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Block(nn.Module):
    dtype: Any
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, x, mask):
        width, dot = x.shape[-1], self.dot_general_cls
        attention = nn.MultiHeadDotProductAttention(
            num_heads=max(width // 64, 1), dtype=self.dtype, qkv_dot_general_cls=dot, out_dot_general_cls=dot
        )
        dense = functools.partial(nn.Dense, dtype=self.dtype, dot_general_cls=dot)
        x += attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask)
        hidden = dense(4 * width)(nn.LayerNorm(dtype=self.dtype)(x))
        return x + dense(width)(nn.gelu(hidden))


class Transformer(nn.Module):
    """Called on tokens, gives its next-token loss. `dtype=float16` is the hand-written half-precision model."""

    layers: int
    width: int
    vocabulary: int = 1024
    dtype: Any = None
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)(tokens)
        mask = nn.make_causal_mask(tokens[:1], dtype=bool)
        for _ in range(self.layers):
            x = Block(self.dtype, self.dot_general_cls)(x, mask)
        logits = nn.Dense(self.vocabulary, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        targets = jnp.roll(tokens, -1, axis=1)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets).mean()


class ResNet(nn.Module):
    """ResNet-18's layout with group norm. Called on images, gives its loss against fixed labels."""

    dtype: Any = None

    @nn.compact
    def __call__(self, images):
        def conv(x, features, stride=1, size=3):
            x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.GroupNorm(dtype=self.dtype)(x)

        x = nn.relu(conv(images, 32))
        for features in (32, 32, 64, 64, 128, 128, 256, 256):
            stride = features // x.shape[-1]
            shortcut = x if stride == 1 else conv(x, features, stride, size=1)
            x = nn.relu(shortcut + conv(nn.relu(conv(x, features, stride)), features))
        logits = nn.Dense(10, dtype=self.dtype)(x.mean((1, 2))).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(images)) % 10).mean()


# Layers, width and vocabulary of GPT-2-shaped trees.
TREES = {
    "150 leaves, 25 M": (12, 384, 8192),
    "1,500 leaves, 25 M": (125, 128, 2048),
    "150 leaves, 250 M": (12, 1280, 8192),
    "1,500 leaves, 250 M": (125, 404, 8192),
    "toy": (1, 64, 64),
}


def tree_shapes(name):
    layers, d, vocabulary = TREES[name]
    matrices = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)]
    layer = [*matrices, *(shape[1:] for shape in matrices), *[(d,)] * 4]
    shapes = [(vocabulary, d), (1024, d), (d,), (d,), *layer * layers]
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def training_cases():
    """The name, the hand-written float16 model and a batch, for each whole train step."""
    key = jax.random.key(0)
    return [
        ("transformer", Transformer(4, 256, dtype=jnp.float16), jax.random.randint(key, (8, 128), 0, 1024)),
        ("ResNet", ResNet(dtype=jnp.float16), jax.random.normal(key, (16, 32, 32, 3))),
    ]
