"""T5 version 1.1 in NNX, written with no thought of precision, and loading its published weights."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from examples.hub import load_model


def linear(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def norm(config, rngs):
    return nnx.RMSNorm(config["d_model"], epsilon=config["layer_norm_epsilon"], rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, config, rngs):
        self.heads, inner = config["num_heads"], config["num_heads"] * config["d_kv"]
        self.layer_norm = norm(config, rngs)
        self.q, self.k, self.v = (linear(config["d_model"], inner, rngs) for _ in range(3))
        self.o = linear(inner, config["d_model"], rngs)

    def __call__(self, x, memory=None, bias=0):
        x = self.layer_norm(x)
        memory = x if memory is None else memory
        q, k, v = (y.reshape(*y.shape[:2], self.heads, -1) for y in (self.q(x), self.k(memory), self.v(memory)))
        weights = nnx.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias)
        return self.o(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*x.shape[:2], -1))


class FeedForward(nnx.Module):
    def __init__(self, config, rngs):
        self.layer_norm = norm(config, rngs)
        self.wi_0, self.wi_1 = (linear(config["d_model"], config["d_ff"], rngs) for _ in range(2))
        self.wo = linear(config["d_ff"], config["d_model"], rngs)

    def __call__(self, x):
        x = self.layer_norm(x)
        return self.wo(nnx.gelu(self.wi_0(x)) * self.wi_1(x))


class Stack(nnx.Module):
    def __init__(self, config, layers, is_decoder, rngs):
        self.is_decoder, self.max_distance = is_decoder, config.get("relative_attention_max_distance", 128)
        self.relative_attention_bias = nnx.Embed(
            config["relative_attention_num_buckets"], config["num_heads"], rngs=rngs
        )
        self.attention = nnx.List(Attention(config, rngs) for _ in range(layers))
        self.cross_attention = nnx.List(Attention(config, rngs) for _ in range(layers * is_decoder))
        self.feed_forward = nnx.List(FeedForward(config, rngs) for _ in range(layers))
        self.final_layer_norm = norm(config, rngs)

    def position_bias(self, length):
        """Near distances get a bucket each and far ones share; the decoder's future is masked."""
        ahead = np.arange(length) - np.arange(length)[:, None]
        count = self.relative_attention_bias.num_embeddings // (1 if self.is_decoder else 2)
        distance, exact = np.abs(ahead), count // 2
        far = exact + np.log(np.maximum(distance, 1) / exact) / np.log(self.max_distance / exact) * (count - exact)
        bucket = np.where(distance < exact, distance, np.minimum(far.astype(int), count - 1))
        bias = self.relative_attention_bias(bucket + (0 if self.is_decoder else count * (ahead > 0))).transpose(2, 0, 1)
        return jnp.where(ahead > 0, -jnp.inf, bias) if self.is_decoder else bias

    def __call__(self, x, memory=None):
        bias = self.position_bias(x.shape[1])
        for index, attention in enumerate(self.attention):
            x += attention(x, bias=bias)
            if self.is_decoder:
                x += self.cross_attention[index](x, memory)
            x += self.feed_forward[index](x)
        return self.final_layer_norm(x)


class T5(nnx.Module):
    def __init__(self, config, rngs):
        self.shared = nnx.Embed(config["vocab_size"], config["d_model"], rngs=rngs)
        self.encoder = Stack(config, config["num_layers"], False, rngs)
        self.decoder = Stack(config, config["num_decoder_layers"], True, rngs)
        self.lm_head = linear(config["d_model"], config["vocab_size"], rngs)

    def __call__(self, prompt, answer):
        """The logits of each token of `answer`, given those before it."""
        shifted = jnp.pad(answer[:, :-1], ((0, 0), (1, 0)))
        return self.lm_head(self.decoder(self.shared(shifted), self.encoder(self.shared(prompt))))


def _stored(weights, path):
    *module, leaf = path
    if "relative_attention_bias" in module:
        module = [module[0], "block.0.layer.0.SelfAttention", module[1]]
    elif len(module) == 4:
        stack, kind, block, part = module
        position, group = {
            "attention": (0, "SelfAttention"),
            "cross_attention": (1, "EncDecAttention"),
            "feed_forward": (1 + (stack == "decoder"), "DenseReluDense"),
        }[kind]
        module = [stack, f"block.{block}.layer.{position}", part if part == "layer_norm" else f"{group}.{part}"]
    array = weights[".".join([*module, "weight"])]
    return array.T if leaf == "kernel" else array


def load(source):
    return load_model(source, T5, _stored)
