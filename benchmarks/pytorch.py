"""The GPT and the denoiser in eager PyTorch. They start from the Flax models' weights, and give the same losses."""

import jax
import numpy as np
import torch
from flax import traverse_util
from torch.nn import functional

EPSILON = 1e-6  # that of Flax's norms


def dense(layer, x):
    return functional.linear(x, layer["kernel"], layer["bias"])


def layer_norm(layer, x):
    return functional.layer_norm(x, x.shape[-1:], layer["scale"], layer["bias"], EPSILON)


def block(layers, x):
    attention, normed = layers["MultiHeadDotProductAttention_0"], layer_norm(layers["LayerNorm_0"], x)
    heads = (
        dense(attention[name], normed).unflatten(-1, (-1, 64)).transpose(1, 2) for name in ("query", "key", "value")
    )
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
    x = x + dense(attention["out"], mixed.transpose(1, 2).flatten(2))
    hidden = dense(layers["Dense_0"], layer_norm(layers["LayerNorm_1"], x))
    return x + dense(layers["Dense_1"], functional.gelu(hidden, approximate="tanh"))


def gpt(layers, tokens):
    x = functional.embedding(tokens, layers["Embed_0"]["embedding"])
    for index in range(sum(name.startswith("Block") for name in layers)):
        x = block(layers[f"Block_{index}"], x)
    logits = dense(layers["Dense_0"], layer_norm(layers["LayerNorm_0"], x))
    return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def denoiser(layers, images):
    def conv(index, x):
        return functional.conv2d(x, layers[f"Conv_{index}"]["kernel"], layers[f"Conv_{index}"]["bias"], padding=1)

    def normed_conv(index, x):
        norm = layers[f"GroupNorm_{index - 1}"]
        return conv(index, functional.silu(functional.group_norm(x, 32, norm["scale"], norm["bias"], EPSILON)))

    timesteps = torch.linspace(1, 999, len(images), device=images.device)
    angles = timesteps[:, None] * 1e4 ** -torch.linspace(0, 1, 64, device=images.device)
    time = functional.silu(dense(layers["Dense_0"], torch.hstack([angles.sin(), angles.cos()])))
    x = conv(0, images)
    for index in (1, 2, 3):
        hidden = normed_conv(2 * index - 1, x) + dense(layers[f"Dense_{index}"], time)[:, :, None, None]
        x = x + normed_conv(2 * index, hidden)
    return functional.mse_loss(normed_conv(7, x).float(), images)


MODELS = {"GPT": gpt, "Denoiser": denoiser}


def parameter(path, array, device):
    """A Flax parameter in PyTorch's layout. Convolutions keep their channels last in memory, which is the faster."""
    tensor, layout = torch.tensor(np.asarray(array), device=device), torch.contiguous_format
    if path[-1] == "bias":
        tensor = tensor.flatten()
    elif tensor.ndim == 4:
        tensor, layout = tensor.permute(3, 2, 0, 1), torch.channels_last
    elif path[-1] == "kernel":
        tensor = (tensor.flatten(0, -2) if path[-2] == "out" else tensor.flatten(1)).T
    return tensor.contiguous(memory_format=layout).requires_grad_()


def stepper(model, params, batch, autocast, learning_rate, weight_decay):
    """A function that takes one AdamW step on JAX's kind of device, waits for it, and returns `(loss,)`."""
    device = {"cpu": "cpu", "gpu": "cuda"}[jax.default_backend()]
    if device == "cuda":  # as XLA does: float32 runs as TF32, and convolutions are tuned
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    flat = {path: parameter(path, array, device) for path, array in traverse_util.flatten_dict(params).items()}
    layers = traverse_util.unflatten_dict(flat)
    optimizer = torch.optim.AdamW(flat.values(), learning_rate, weight_decay=weight_decay, fused=True)
    batch = torch.tensor(np.asarray(batch), device=device)
    batch = batch.permute(0, 3, 1, 2) if batch.is_floating_point() else batch.long()

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = MODELS[model](layers, batch)
        loss.backward()
        optimizer.step()
        return (loss.item(),)

    return step
