"""The GPUs that the benchmarks model: their data sheets' peaks, and what XLA must know to compile for them."""

from typing import NamedTuple


class Peaks(NamedTuple):
    """`operations_per_second` is by the item size of a matmul's operands. Float32 runs as TF32."""

    bytes_per_second: float
    operations_per_second: dict[int, float]


_HOPPER = {1: 1979e12, 2: 989e12, 4: 495e12, 8: 67e12}
# The SXM boards. An A100's one-byte peak is int8's: it has no float8 matmul, and XLA widens those operands.
PEAKS = {
    "h100": Peaks(3.35e12, _HOPPER),
    "h200": Peaks(4.8e12, _HOPPER),
    "a100": Peaks(2.04e12, {1: 624e12, 2: 312e12, 4: 156e12, 8: 19.5e12}),
}

# The boards with 80 GB, in the fields of XLA's GpuDeviceInfoProto.
_EVERY_GPU = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
DESCRIPTIONS = {
    "h100": {
        "cuda_compute_capability": "{ major: 9 }",
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "shared_memory_per_block_optin": 227 * 1024,
        "shared_memory_per_core": 228 * 1024,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 84_942_979_072,
        "memory_bandwidth": 3_352_320_000_000,
    },
    "a100": {
        "cuda_compute_capability": "{ major: 8 }",
        "core_count": 108,
        "fpus_per_core": 64,
        "clock_rate_ghz": 1.41,
        "shared_memory_per_block_optin": 163 * 1024,
        "shared_memory_per_core": 164 * 1024,
        "l2_cache_size": 40 * 2**20,
        "device_memory_size": 85_100_068_864,
        "memory_bandwidth": 2_039_040_000_000,
    },
}


def target_config(name):
    """The text from which XLA compiles for this GPU with no device."""
    fields = " ".join(f"{field}: {value}" for field, value in {**_EVERY_GPU, **DESCRIPTIONS[name]}.items())
    return (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{name.upper()}" '
        # Without a CUDA version, XLA never chooses cuBLASLt for float8.
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    )


def modelled_as(device_kind):
    """The name in `PEAKS` of a device such as "NVIDIA A100-SXM4-80GB". Any other is held against the H100."""
    return next((name for name in PEAKS if name in device_kind.lower()), "h100")
