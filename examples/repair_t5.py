"""flan-t5-small's real weights overflow float16. Deny the layers that analyze names, or scale each tensor."""

import argparse
import re
import time

import jax
import jax.numpy as jnp
import optax

import lossscale as ls
from examples import t5
from examples.hub import ModelFilesError, load_tokenizer


def loss_fn(model, prompt, answer):
    return optax.softmax_cross_entropy_with_integer_labels(model(prompt, answer), answer).mean()


def per_tensor_errors(args):
    """How far the loss and the gradient are from float32's, with no deny list and no loss scale."""
    (exact_loss, exact), (loss, grads) = (
        jax.jit(jax.value_and_grad(fn))(*args) for fn in (loss_fn, ls.autocast(loss_fn, scaling="per_tensor"))
    )
    return float(abs(loss / exact_loss - 1)), float(
        optax.tree.norm(optax.tree.sub(grads, exact)) / optax.tree.norm(exact)
    )


def main(argv=None):
    """Returns the float32, float16 and repaired losses, the share of matmuls in float16, and `per_tensor_errors`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small", help="a hub name or a folder")
    parser.add_argument("--prompt", default="translate English to German: The small house stands beside the river.")
    parser.add_argument("--answer", default="Das kleine Haus steht neben dem Fluss.")
    options = parser.parse_args(argv)
    try:
        tokenizer, model = load_tokenizer(options.model), t5.load(options.model)
    except ModelFilesError as error:
        parser.error(str(error))
    args = (model, *(jnp.array([tokenizer.encode(text).ids]) for text in (options.prompt, options.answer)))

    start = time.perf_counter()
    report = ls.analyze(loss_fn, *args)
    print(f"{report}\n\nanalyze took {time.perf_counter() - start:.0f} s\n")

    repaired = jax.jit(ls.autocast(loss_fn, deny=report.suggested_deny))
    losses = [float(fn(*args)) for fn in (jax.jit(loss_fn), jax.jit(ls.autocast(loss_fn)), repaired)]
    for name, loss in zip(("float32", "float16", "float16 with suggested_deny"), losses, strict=True):
        print(f"{name:28} loss {loss:.4f}")
    operands = re.findall(r"dot_general .*: \(tensor<[\dx]*(f\d+)>", repaired.lower(*args).as_text())
    print(f"{operands.count('f16')} of {len(operands)} matmuls stay in float16.")
    errors = per_tensor_errors(args)
    print(f"With scaling='per_tensor' instead, the loss is {errors[0]:.3%} off and the gradient {errors[1]:.3%}.")
    return *losses, operands.count("f16") / len(operands), *errors


if __name__ == "__main__":
    main()
