"""Fine-tune distilgpt2 on a text file in float32, float16 and float8, and compare the loss curves."""

import argparse
import pydoc_data.topics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import lossscale as ls
from examples import gpt2
from examples.hub import load_tokenizer

BATCH, LENGTH, HELD_OUT_BATCHES = 2, 64, 4

RUNS = {
    "float32": ls.mixed_precision(enabled=False),
    # From the default scale the first few steps overflow and are skipped, which would shift the curve.
    "float16": ls.mixed_precision("mixed_float16", scaler=ls.dynamic(2**9)),
    "per-tensor": ls.mixed_precision("mixed_float16", scaling="per_tensor"),
    "float8": ls.mixed_precision("mixed_float8"),
}


class Run(NamedTuple):
    losses: np.ndarray
    held_out_loss: float
    skipped_steps: int


def loss_fn(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()


def finetune(name, model, batches, held_out):
    """The three marked lines are all that differs from a plain loop. The held-out loss is computed in float32."""
    amp = RUNS[name]  # 1
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-5))
    optimizer = nnx.Optimizer(model, amp.wrap_optimizer(tx), wrt=nnx.Param)  # 2

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, tokens):
        loss, grads = amp.value_and_grad(loss_fn, optimizer)(model, tokens)  # 3
        optimizer.update(model, grads)
        return loss

    losses = [float(train_step(model, optimizer, tokens)) for tokens in tqdm(batches, desc=f"{name:10}", ncols=90)]
    held_out_loss = float(nnx.jit(loss_fn)(model, held_out))
    return Run(np.array(losses), held_out_loss, int(ls.stats(optimizer).skipped_steps))


def sample(tokens, *shape):
    starts = np.random.default_rng(0).integers(len(tokens) - LENGTH, size=(*shape, 1))
    return tokens[starts + np.arange(LENGTH + 1)]


def main(argv=None):
    """Returns each run by name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file; by default, Python's built-in help")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--runs", nargs="+", choices=list(RUNS)[1:], default=list(RUNS)[1:], help="beside float32")
    options = parser.parse_args(argv)
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(pydoc_data.topics.topics.values())
        tokens = np.array(load_tokenizer(options.model).encode(text).ids, np.int32)
        if len(tokens) <= LENGTH:
            parser.error(f"The text has {len(tokens)} tokens. Use one with more than {LENGTH}.")
        split = len(tokens) * 9 // 10
        if len(tokens) - split > LENGTH:
            tokens, unseen = tokens[:split], tokens[split:]
        else:
            print("The text is too short to hold any of it out, so the held-out loss is measured on the training text.")
            unseen = tokens
        batches, held_out = sample(tokens, options.steps, BATCH), sample(unseen, HELD_OUT_BATCHES * BATCH)
        runs = {
            name: finetune(name, gpt2.load(options.model), batches, held_out) for name in ("float32", *options.runs)
        }
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    print(f"\n{'':10} {'largest gap from float32':>24} {'held-out loss':>14} {'skipped steps':>14}")
    for name, run in runs.items():
        gap = np.max(np.abs(run.losses / runs["float32"].losses - 1))
        print(f"{name:10} {gap:24.2%} {run.held_out_loss:14.4f} {run.skipped_steps:14}")
    return runs


if __name__ == "__main__":
    main()
