"""Read a text, hold out its last tenth, and cut training examples from it."""

import pydoc_data.topics

import numpy as np

HELP = "a UTF-8 text file; by default, Python's built-in help"


class TextError(OSError):
    """A text cannot be trained on."""


def read(path):
    try:
        return path.read_text("utf-8-sig") if path else "".join(pydoc_data.topics.topics.values())
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 text: {error}") from error


def split(tokens, length):
    """The tokens to train on and those held out. Each part has more than `length`."""
    tokens = np.array(tokens, np.int32)
    if len(tokens) <= length:
        raise TextError(f"The text has {len(tokens)} tokens. Use one with more than {length}.")
    seen, unseen = np.split(tokens, [len(tokens) * 9 // 10])
    if len(unseen) > length:
        return seen, unseen
    print("The text is too short to hold any of it out, so the held-out loss is measured on the training text.")
    return tokens, tokens


def sample(tokens, length, shape, seed=0):
    """Random runs of `length` inputs and one more token, which is the last target."""
    starts = np.random.default_rng(seed).integers(len(tokens) - length, size=(*shape, 1))
    return tokens[starts + np.arange(length + 1)]
