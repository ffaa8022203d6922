"""An `AMP` section as a mixed-precision bundle."""

from typing import Any

from lossscale import scalers
from lossscale.casting.levels import LEVELS
from lossscale.casting.policy import Policy, get_policy
from lossscale.config import fields
from lossscale.config.fields import IGNORED, ConfigError, Field, number, one_of, switch
from lossscale.precision import MixedPrecision, mixed_precision


def _overrides(section: Any, path: str) -> dict[str, Policy]:
    overrides = {}
    for selector, policy in fields.as_mapping(section, path).items():
        pattern, name = (fields.text(part, f"{path}.{selector}") for part in (selector, policy))
        try:
            overrides[pattern] = get_policy(name)
        except ValueError as error:
            raise ConfigError(f"{path}.{selector}: {error}") from error
    return overrides


_KEYS = {
    "use_amp": Field(switch, True),
    "level": Field(one_of(list(LEVELS)), "O1"),
    "scale_loss": Field(number(scalers.SMALLEST_SCALE, 2.0**32), None),
    "use_dynamic_loss_scaling": Field(switch, None),
    "dtype": Field(one_of(["float16", "bfloat16", "float8"]), "float16"),
    "allow": Field(fields.words, ()),
    "deny": Field(fields.words, ()),
    "overrides": Field(_overrides, None),
    "scaling": Field(one_of(["per_tensor"]), None),
    "reduce_dtype": Field(one_of(["float32"]), None),
    "use_fp16_test": IGNORED,
    "use_promote": IGNORED,
}
_OTHER_SECTIONS = ("Optimizer", "Global", "Arch")


def build_mixed_precision(amp_config: Any) -> MixedPrecision:
    """The bundle that `lossscale.mixed_precision` would give for an `AMP` section, or for a file with one.

    None, or a training file with no such section, gives a disabled bundle.

    Examples:
        >>> amp = build_mixed_precision({"level": "O2", "scale_loss": 128.0, "use_dynamic_loss_scaling": True})
        >>> amp.level, type(amp.scaler).__name__, float(amp.scaler.loss_scale)
        ('O2', 'DynamicLossScale', 128.0)
    """
    if any(fields.has_key(amp_config, section) for section in ("AMP", *_OTHER_SECTIONS)):
        amp_config = fields.lookup(amp_config, "AMP", "config")
    if fields.is_absent(amp_config):
        return mixed_precision(enabled=False)
    keys = fields.read(amp_config, "AMP", _KEYS)
    scale, dynamic = keys["scale_loss"], keys["use_dynamic_loss_scaling"]
    scaler: Any
    if dynamic:
        scaler = scalers.dynamic(scale, min_scale=min(scale, 1)) if scale else "dynamic"
    else:
        scaler = "auto" if scale is None and dynamic is None else scale or 1
    options = {name: keys[name] for name in ("level", "allow", "deny", "overrides", "scaling", "reduce_dtype")}
    return mixed_precision(f"mixed_{keys['dtype']}", scaler=scaler, enabled=keys["use_amp"], **options)
