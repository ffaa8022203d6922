"""Finding where a file asks for mixed precision: PaddleClas, PLSC, PaddleOCR and PaddleDetection each have a place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lossscale._jax.frames import warn
from lossscale._util.checks import nearest
from lossscale.config import amp_keys, fields
from lossscale.config.amp_keys import COMMON_WORDS, KEYS, SECTION_KEYS
from lossscale.config.fields import ConfigError

Section = Mapping[Any, Any]

# A mapping with one of these is a whole file and not an AMP section.
_FILE_KEYS = ("AMP", "FP16", "Global", "Optimizer", "Arch", "Architecture", "OptimizerBuilder", "Model", "_BASE_")
_SWITCH_NAMES = ("enable", "enabled")
_DEFAULTS = {name: field.default for name, field in KEYS.items()}
_PADDLE_OCR = {"level": "O2"}
_PADDLE_DETECTION = {"scale_loss": 1024.0, "use_dynamic_loss_scaling": True}
_PLSC = {**_PADDLE_DETECTION, "incr_every_n_steps": 1000, "decr_every_n_nan_or_inf": 2}


class Request(NamedTuple):
    """What a file asks for.

    Attributes:
        settings: A value for each of `amp_keys.KEYS`.
        read: The paths of the keys and sections that were dealt with.
    """

    settings: dict[str, Any]
    read: frozenset[str] = frozenset()


def is_file(config: Any) -> bool:
    return any(fields.has_key(config, key) for key in _FILE_KEYS)


def read_section(section: Any) -> Request:
    """An `AMP` section, in which any fault is an error."""
    if fields.is_absent(section):
        return Request(_with_level({"use_amp": False}, {}, ""))
    return Request(_with_level(fields.read(section, "AMP", SECTION_KEYS), {}, "AMP."), frozenset({"amp"}))


def read_file(config: Section) -> Request:
    """The request in the first of these places: `AMP`, another section, keys under `Global`, keys at the top."""
    section = fields.lookup(config, "AMP", "config")
    if section is not None and fields.as_switch(section) is None:
        return read_section(section)
    parents = [*((f"{name}.", section) for name, section in _subsections(config, "global")), ("", config)]
    for prefix, parent in parents:
        for name, section in _subsections(parent, "amp", "fp16"):
            return _read_other_section(section, f"{prefix}{name}", is_plsc=fields.fold(name) == "fp16")
    for prefix, parent in parents:
        if _switches_on(parent):
            return _read_loose_keys(parent, prefix)
    return read_section(None)


def _subsections(parent: Section, *names: str) -> list[tuple[str, Section]]:
    return [(key, value) for key, value in parent.items() if fields.fold(key) in names and isinstance(value, Mapping)]


def _switches_on(parent: Section) -> bool:
    def switches(setting: str) -> list[bool | None]:
        return [fields.as_switch(value) for key, value in parent.items() if amp_keys.setting_of(key) == setting]

    return any(switches("use_amp")) or (not switches("use_amp") and any(switches("use_pure_fp16")))


def _read_other_section(section: Section, path: str, *, is_plsc: bool) -> Request:
    # Many tools switch a section off with "enabled: false", which must not pass for a section that asks for float16.
    entries = [(f"{path}.", "use_amp" if fields.fold(key) in _SWITCH_NAMES else key, x) for key, x in section.items()]
    for name, scaler in _subsections(section, "gradscaler"):
        entries.remove((f"{path}.", name, scaler))
        entries += [(f"{path}.{name}.", key, value) for key, value in scaler.items()]
    settings = _with_level(_read_leniently(entries), _PLSC if is_plsc else {}, f"{path}.")
    if is_plsc and settings["level"] == "O0":
        settings["use_amp"] = False
    return Request(settings, frozenset({fields.fold(path)}))


def _read_loose_keys(parent: Section, prefix: str) -> Request:
    def is_ours(key: Any, value: Any) -> bool:
        setting = amp_keys.setting_of(key)
        if setting == "use_amp":  # one switch is on, and the others may be about inference
            return bool(fields.as_switch(value))
        if fields.fold(key) in COMMON_WORDS:
            return amp_keys.is_setting(fields.fold(key), value)
        return setting is not None

    entries = [(prefix, key, value) for key, value in parent.items() if is_ours(key, value)]
    defaults: dict[str, Any] = _PADDLE_OCR if prefix else {}
    if any(fields.fold(key) in ("amp", "init_loss_scaling") for _, key, _ in entries):
        defaults = {**defaults, **_PADDLE_DETECTION}
    settings = _with_level(_read_leniently(entries), defaults, prefix)
    return Request(settings, frozenset(f"{fields.fold(prefix)}{fields.fold(key)}" for _, key, _ in entries))


def _read_leniently(entries: list[tuple[str, Any, Any]]) -> dict[str, Any]:
    """The settings that can be read, with a warning for the others: the file was written for another program."""
    settings: dict[str, Any] = {}
    faults = []
    for prefix, key, value in entries:
        path, setting = f"{prefix}{fields.shown(key)}", amp_keys.setting_of(key)
        if fields.is_absent(value):
            continue
        if setting is None:
            if not fields.asks_nothing(value):
                faults.append(f"{path}: {_why_unknown(key)}")
            continue
        try:
            parsed = KEYS[setting].parse(value, path)
        except ConfigError as error:
            faults.append(str(error))
            continue
        if settings.setdefault(setting, parsed) != parsed:
            faults.append(f"{path}: an earlier key gives {setting} another value. Keep one.")
    if faults and settings.get("use_amp", True):
        warn(f"These keys are ignored. {' '.join(faults[:12])}")
    return settings


def _why_unknown(key: Any) -> str:
    if fields.fold(key).endswith(("white_list", "black_list")):
        return "it lists Paddle's operators. Name modules with allow or deny instead."
    return f"lossscale has no such setting.{nearest(fields.shown(key), amp_keys.NAMES)} Correct or remove it."


def _with_level(given: dict[str, Any], layout_defaults: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Fills in the defaults, and reads `use_pure_fp16`, which is Paddle's older name for level O2."""
    settings = {**_DEFAULTS, **layout_defaults, **given}
    if settings["use_pure_fp16"] and given.get("level") is None:
        settings["level"] = "O2"
    elif settings["use_pure_fp16"] and settings["use_amp"] and settings["level"] != "O2":
        warn(f"{prefix}use_pure_fp16 means level O2, but level is {settings['level']}, which wins. Remove one.")
    return {**settings, "level": settings["level"] or "O1"}
