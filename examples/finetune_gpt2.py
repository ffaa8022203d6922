"""Fine-tune distilgpt2 on a text file in float32 and in float16, and compare the two loss curves."""

import argparse
import pydoc_data.topics
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import lossscale as ls
from examples import gpt2
from examples.hub import load_tokenizer

BATCH, LENGTH = 2, 64


def loss_fn(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()


def finetune(model, batches, policy):
    """The loss of each step. The three marked lines are all that differs from a plain loop."""
    # From the default scale the first few steps overflow and are skipped, which would shift the curve.
    amp = ls.mixed_precision(policy, scaler=ls.dynamic(2**9), enabled=policy != "float32")  # 1
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-5))
    optimizer = nnx.Optimizer(model, amp.wrap_optimizer(tx), wrt=nnx.Param)  # 2

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, tokens):
        loss, grads = amp.value_and_grad(loss_fn, optimizer)(model, tokens)  # 3
        optimizer.update(model, grads)
        return loss

    losses = [float(train_step(model, optimizer, tokens)) for tokens in tqdm(batches, desc=policy, ncols=90)]
    print(ls.stats(optimizer))
    return np.array(losses)


def main(argv=None):
    """Returns the largest relative difference between the curves."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file; by default, Python's built-in help")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args(argv)
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(pydoc_data.topics.topics.values())
        tokens = np.array(load_tokenizer(options.model).encode(text).ids, np.int32)
        if len(tokens) <= LENGTH:
            parser.error(f"The text has {len(tokens)} tokens. Use one with more than {LENGTH}.")
        starts = np.random.default_rng(0).integers(len(tokens) - LENGTH, size=(options.steps, BATCH, 1))
        batches = tokens[starts + np.arange(LENGTH + 1)]
        full, half = (finetune(gpt2.load(options.model), batches, policy) for policy in ("float32", "mixed_float16"))
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    print("step  float32  float16", *(f"{i:4} {full[i]:8.4f} {half[i]:8.4f}" for i in range(len(full))), sep="\n")
    difference = float(np.max(np.abs(half / full - 1)))
    print(f"The curves differ by at most {difference:.2%}.")
    return difference


if __name__ == "__main__":
    main()
