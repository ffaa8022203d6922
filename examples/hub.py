"""Load a pretrained model's files, in a local folder or on the Hugging Face hub."""

import importlib
import json
import re
from pathlib import Path

import jax.numpy as jnp
from flax import nnx

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class ModelFilesError(OSError):
    """A model's files could not be found or downloaded."""


def model_files(source: str | Path, *filenames: str) -> list[Path]:
    """Returns the local path of each file, in order, downloading those that are not cached.

    Args:
        source: A folder, or a hub name such as "distilbert/distilgpt2". A folder that exists wins.
        *filenames: The files needed, such as "config.json" and "model.safetensors".

    Raises:
        ModelFilesError: With a message fit to show to the user.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        missing = [name for name in filenames if not (folder / name).is_file()]
        if missing:
            raise ModelFilesError(f"The folder {folder} lacks {', '.join(missing)}.")
        return [folder / name for name in filenames]
    if folder.exists():
        raise ModelFilesError(f"{folder} is a file. Name the folder that holds {', '.join(filenames)}.")
    if not _HUB_NAME.fullmatch(str(source)):
        raise ModelFilesError(f"There is no folder {source}, and it is not a hub name such as owner/model.")
    return [_download(str(source), name) for name in filenames]


def load_tokenizer(source):
    (file,) = model_files(source, "tokenizer.json")
    return _optional("tokenizers").Tokenizer.from_file(str(file))


def load_model(source, model_class, stored):
    """The NNX model `model_class(config, rngs)`, with `stored(weights, path)` in each parameter."""
    config_file, file = model_files(source, "config.json", "model.safetensors")
    weights = _optional("safetensors.numpy").load_file(file)
    model = nnx.eval_shape(lambda: model_class(json.loads(config_file.read_text()), nnx.Rngs(0)))
    for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        try:
            parameter.set_value(jnp.asarray(stored(weights, [*map(str, path)]), parameter.dtype))
        except KeyError as error:
            raise ModelFilesError(f"{file} has no tensor {error}. Name a model of this architecture.") from error
    return model


def _optional(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ModelFilesError(f'This example needs {name}. Run: pip install ".[pretrained]"') from error


def _download(model: str, filename: str) -> Path:
    hf_hub_download = _optional("huggingface_hub").hf_hub_download
    try:
        return Path(hf_hub_download(model, filename))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelFilesError(
            f"There is no folder {model}, and {filename} could not be downloaded from the hub model "
            f"of that name: {reason}"
        ) from error
