"""scikit-learn's 8x8 handwritten digits, and the options that the examples on them share."""

import argparse
from pathlib import Path

import numpy as np
import optax
from sklearn.datasets import load_digits

TRAINING_IMAGES = 1400


def load():
    """Training and test sets, each a pair of images and labels."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order, ..., None].astype(np.float32) / 16, digits.target[order].astype(np.int32)
    return (images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES]), (images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:])


def batch(data, step, size=64, spoil=None):
    """The batch of a step, so that a resumed run sees the same data. That of step `spoil` is multiplied by 6e4."""
    images, labels = data
    chosen = np.random.default_rng(step).choice(len(labels), size, replace=False)
    return images[chosen] * np.float32(6e4 if step == spoil else 1), labels[chosen]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def evaluate(logits, labels):
    """Prints and returns the test loss and accuracy."""
    loss, accuracy = float(cross_entropy(logits, labels)), float((logits.argmax(-1) == labels).mean())
    print(f"test loss {loss:.4f}, accuracy {accuracy:.1%}")
    return loss, accuracy


def parser(description, steps=300):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--policy", default="mixed_float16", choices=["mixed_float16", "mixed_bfloat16", "float32"])
    return parser


def cnn_parser(description):
    options = parser(description)
    options.add_argument("--checkpoints", type=Path, help="a folder to resume from and save to")
    options.add_argument("--spoil", type=int, help="multiply this step's batch by 6e4")
    return options
