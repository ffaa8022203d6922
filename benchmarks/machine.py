"""What the benchmarks ran on."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import jax

# Those of x86 and of Arm, as Linux names them.
FEATURES = ["amx_bf16", "amx_fp16", "amx_int8", "avx512_bf16", "avx512_fp16", "avx512_vnni", "avx_vnni", "f16c"]
FEATURES += ["bf16", "svebf16", "asimdhp", "i8mm", "asimddp", "sme"]


def processor():
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return f"{platform.processor()}; its half-precision features are read only on Linux"
    name, words = re.search(r"model name\s*: (.*)", text), set(text.split())
    features = ", ".join(feature for feature in FEATURES if feature in words) or "none"
    amx = "" if "amx_bf16" in words else " (no AMX)"
    return f"{name[1] if name else platform.machine()}; half-precision and int8 features: {features}{amx}"


def describe():
    versions = [f"Python {platform.python_version()}"]
    for name in ("jax", "flax", "optax", "jmp", "qwix", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return (
        f"Device: {jax.devices()[0].device_kind}. Host: {os.cpu_count()} cores of {processor()}. {', '.join(versions)}."
    )
