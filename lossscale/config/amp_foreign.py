"""Refusing the files of DeepSpeed and Accelerate, which look like Paddle's and mean something else."""

from collections.abc import Iterator, Mapping
from typing import Any

from lossscale.config import fields
from lossscale.config.fields import ConfigError

_ACCELERATE_KEYS = ("compute_environment", "distributed_type", "downcast_bf16", "deepspeed_config", "fsdp_config")
_DEEPSPEED_KEYS = ("zero_optimization", "train_micro_batch_size_per_gpu", "initial_scale_power", "loss_scale_window")
# These may mean anything in a file that has one of Paddle's sections.
_COMMON_KEYS = {"mixed_precision": "Accelerate", "train_batch_size": "DeepSpeed", "steps_per_print": "DeepSpeed"}
_DEEPSPEED_SECTIONS = ("fp16", "bf16", "bfloat16", "torch_autocast")
_SCALER_KEYS = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale", "auto_cast")


def refuse_other_formats(config: Any, *, has_paddle_section: bool) -> None:
    """Raises if `config` was written for DeepSpeed or Accelerate, unless someone has added an `AMP` section to it."""
    if not isinstance(config, Mapping) or _has_own_section(config):
        return
    for tool, path in _signs(config, has_paddle_section):
        raise ConfigError(
            f"{path}: this is a configuration for {tool}, which lossscale does not read. Add a section such as "
            "'AMP: {dtype: bfloat16}', or call lossscale.mixed_precision. The migration page (docs/migration.md) "
            'translates the keys, under "Files of DeepSpeed and Accelerate".'
        )


def _has_own_section(config: Mapping[Any, Any]) -> bool:
    sections = [value for key, value in config.items() if fields.fold(key) == "amp" and isinstance(value, Mapping)]
    return any(not fields.has_key(x, "enabled") and not fields.has_key(x, "opt_level") for x in sections)


def _signs(config: Mapping[Any, Any], has_paddle_section: bool) -> Iterator[tuple[str, str]]:
    """Each key that marks the file as another tool's, as the tool's name and the key's path. The surest come first."""
    shown = {fields.fold(key): fields.shown(key) for key in config}
    yield from (("Accelerate", shown[name]) for name in _ACCELERATE_KEYS if name in shown)
    for key, section in config.items():
        yield from (("DeepSpeed", f"{fields.shown(key)}.{x}") for x in _deepspeed_keys_in(key, section))
    yield from (("DeepSpeed", shown[name]) for name in _DEEPSPEED_KEYS if name in shown)
    if not has_paddle_section:
        yield from ((tool, shown[name]) for name, tool in _COMMON_KEYS.items() if name in shown)


def _deepspeed_keys_in(name: Any, section: Any) -> list[str]:
    if fields.fold(name) == "amp":  # DeepSpeed's section for Apex is in lower case, and Paddle's in capitals
        keys = ["opt_level", "enabled"] if name == "amp" else ["opt_level"]
    elif fields.fold(name) in _DEEPSPEED_SECTIONS:
        is_plsc = fields.has_key(section, "level") or fields.has_key(section, "GradScaler")
        keys = [] if is_plsc else ["enabled", *_SCALER_KEYS]
    else:
        keys = []
    return [key for key in keys if fields.has_key(section, key)]
