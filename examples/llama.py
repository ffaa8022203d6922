"""Llama in NNX, written in bfloat16 as most are, and loading published weights such as SmolLM2's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from examples.hub import ModelFilesError, load_model

BFLOAT16 = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


def rotate(heads, base=1e4):
    """Rotary position embedding, for an array of examples, positions, heads and features."""
    half = heads.shape[-1] // 2
    angles = jnp.arange(heads.shape[1])[:, None, None] * base ** -(jnp.arange(half) / half)
    first, second = jnp.split(heads, 2, axis=-1)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.head_size, self.base = width // config["num_attention_heads"], float(config["rope_theta"])
        shared = config["num_key_value_heads"] * self.head_size
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs, **BFLOAT16)
        norm = functools.partial(nnx.RMSNorm, width, epsilon=config["rms_norm_eps"], rngs=rngs, **BFLOAT16)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = nnx.Dict(
            q_proj=linear(width, width),
            k_proj=linear(width, shared),
            v_proj=linear(width, shared),
            o_proj=linear(width, width),
        )
        self.mlp = nnx.Dict(
            gate_proj=linear(width, hidden), up_proj=linear(width, hidden), down_proj=linear(hidden, width)
        )

    def __call__(self, x):
        attention, normed = self.self_attn, self.input_layernorm(x)
        q, k, v = (attention[f"{name}_proj"](normed).reshape(*x.shape[:2], -1, self.head_size) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotate(q, self.base), rotate(k, self.base), v, is_causal=True)
        x += attention.o_proj(mixed.reshape(x.shape))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(nnx.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


class Llama(nnx.Module):
    """The layers' weights are stacked and scanned, so one layer is compiled for all."""

    def __init__(self, config, rngs):
        if config.get("model_type") != "llama" or not config.get("tie_word_embeddings") or config.get("rope_scaling"):
            raise ModelFilesError("Name a Llama with tied embeddings and no rope_scaling, such as SmolLM2.")
        width, self.depth = config["hidden_size"], config["num_hidden_layers"]
        self.embed_tokens = nnx.Embed(config["vocab_size"], width, rngs=rngs, **BFLOAT16)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(jax.random.split(rngs(), self.depth))
        self.norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs, **BFLOAT16)

    def __call__(self, tokens):
        graph, weights = nnx.split(self.layers)
        x, _ = jax.lax.scan(lambda x, layer: (nnx.merge(graph, layer)(x), None), self.embed_tokens(tokens), weights)
        return self.embed_tokens.attend(self.norm(x))


def _stored(weights, path):
    *module, leaf = path
    if module[0] != "layers":
        return weights[f"model.{module[0]}.weight"]
    depth = sum(name.endswith(".input_layernorm.weight") for name in weights)
    layers = [weights[".".join(["model.layers", str(index), *module[1:], "weight"])] for index in range(depth)]
    return np.stack([array.T if leaf == "kernel" else array for array in layers])


def load(source):
    return load_model(source, Llama, _stored)
