"""Small float32 models in linen and NNX. `build` gives a loss function and its parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from tests.helpers import normal

WIDTH, CLASSES = 16, 8


def rotary(x):
    half = x.shape[-1] // 2
    angles = jnp.einsum(
        "t,f->tf", jnp.arange(x.shape[1], dtype=jnp.float32) + 2040, 100.0 ** -(jnp.arange(half) / half)
    )
    sin, cos = jnp.sin(angles)[:, None], jnp.cos(angles)[:, None]
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attend(qkv):
    q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], 2, -1), 3, axis=-1)
    mask = jnp.tril(jnp.ones((q.shape[1],) * 2, bool)).at[0].set(False)  # one row is fully masked
    return nn.dot_product_attention(rotary(q), rotary(k), v, mask=mask).reshape(*qkv.shape[:2], -1)


class LinenMLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(CLASSES)(nn.gelu(nn.Dense(WIDTH, dtype=jnp.float32)(x)))


class LinenResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(WIDTH, (3, 3))(x)
        y = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(WIDTH, (3, 3))(x)))
        y = nn.BatchNorm(use_running_average=False)(nn.Conv(WIDTH, (3, 3))(y))
        return nn.Dense(CLASSES)(nn.relu(x + y).mean((1, 2)))


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(CLASSES, WIDTH)
        x = embed(tokens)
        for _ in range(2):
            x += nn.Dense(WIDTH)(attend(nn.Dense(3 * WIDTH)(nn.RMSNorm()(x))))
            h = nn.RMSNorm()(x)
            x += nn.Dense(WIDTH)(nn.silu(nn.Dense(WIDTH)(h)) * nn.Dense(WIDTH)(h))
        return embed.attend(nn.RMSNorm()(x))[:, -1]


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Dense(WIDTH)(nn.LayerNorm()(x))), None


class LinenScanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(nn.remat(LinenLayer), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return nn.Dense(CLASSES)(layers(name="layers")(x, None)[0])


class LinenLSTM(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(CLASSES)(nn.RNN(nn.LSTMCell(WIDTH))(x)[:, -1])


class NnxMLP(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(WIDTH, WIDTH, dtype=jnp.float32, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.gelu(self.hidden(x)))


class NnxResNet(nnx.Module):
    def __init__(self, rngs):
        self.convs = nnx.List(nnx.Conv(inputs, WIDTH, (3, 3), rngs=rngs) for inputs in (3, WIDTH, WIDTH))
        self.norms = nnx.List(nnx.BatchNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = self.convs[0](x)
        y = self.norms[1](self.convs[2](nnx.relu(self.norms[0](self.convs[1](x)))))
        return self.head(nnx.relu(x + y).mean((1, 2)))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(CLASSES, WIDTH, rngs=rngs)
        self.norms = nnx.List(nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(3))
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out, self.up, self.down = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(3))

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.out(attend(self.qkv(self.norms[0](x))))
        x += self.down(nnx.silu(self.up(self.norms[1](x))))
        return self.embed.attend(self.norms[2](x))[:, -1]


class NnxLayer(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + nnx.tanh(self.dense(self.norm(x)))


class NnxScanned(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: NnxLayer(nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers))


class NnxLSTM(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.LSTMCell(WIDTH, WIDTH, rngs=rngs), rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(self.rnn(x)[:, -1])


MODELS = {
    "mlp": (LinenMLP, NnxMLP, lambda: normal(0, 16, WIDTH)),
    "resnet": (LinenResNet, NnxResNet, lambda: normal(0, 16, 6, 6, 3)),
    "transformer": (LinenTransformer, NnxTransformer, lambda: normal(0, 16, 12, CLASSES).argmax(-1)),
    "scanned": (LinenScanned, NnxScanned, lambda: normal(0, 16, WIDTH)),
    "lstm": (LinenLSTM, NnxLSTM, lambda: normal(0, 16, 5, WIDTH)),
}


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits)) % CLASSES).mean()


def build(name, framework):
    linen_class, nnx_class, make_batch = MODELS[name]
    x = make_batch()
    if framework == "nnx":
        return lambda model: cross_entropy(model(x)), nnx_class(nnx.Rngs(0))
    variables = jax.jit(linen_class().init)(jax.random.key(0), x)

    def loss_fn(params):
        return cross_entropy(linen_class().apply({**variables, "params": params}, x, mutable="batch_stats")[0])

    return loss_fn, variables["params"]
