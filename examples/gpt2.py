"""GPT-2 in NNX, written with no thought of precision, and loading its published weights."""

import jax.numpy as jnp
from flax import nnx

from examples.hub import load_model


class Block(nnx.Module):
    def __init__(self, width, heads, epsilon, rngs):
        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(c_attn=nnx.Linear(width, 3 * width, rngs=rngs), c_proj=nnx.Linear(width, width, rngs=rngs))
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, rngs=rngs), c_proj=nnx.Linear(4 * width, width, rngs=rngs)
        )

    def __call__(self, x):
        qkv = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        mixed = nnx.dot_product_attention(*jnp.split(qkv, 3, axis=2), mask=nnx.make_causal_mask(x[..., 0]) > 0)
        x += self.attn.c_proj(mixed.reshape(x.shape))
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List(Block(width, config["n_head"], epsilon, rngs) for _ in range(config["n_layer"]))
        self.ln_f = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def __call__(self, tokens):
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def load(source):
    def stored(weights, path):
        name = ".".join([*path[:-1], "bias" if path[-1] == "bias" else "weight"])
        return weights[name if name in weights else f"transformer.{name}"]

    return load_model(source, GPT2, stored)
