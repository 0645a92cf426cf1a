"""Hardware."""

from __future__ import annotations

import re

# Dense datasheet TFLOP/s in bfloat16 and in float32 (without TF32), by a pattern for the whole device name.
PEAK_TFLOPS = {
    r"NVIDIA (H100 80GB HBM3|H200)": (989.4, 66.9),
    r"NVIDIA H[12]00 NVL": (835.5, 60.0),
    r"NVIDIA H100 PCIe": (756.0, 51.2),
    r"NVIDIA A100[- ](SXM4-[48]0GB|PCIE-40GB|80GB PCIe)": (312.0, 19.5),
    r"NVIDIA B200": (2250.0, 75.0),
    r"NVIDIA L40S": (362.05, 91.6),
    r"NVIDIA L4": (121.0, 30.3),
    r"NVIDIA A40": (149.7, 37.4),
    r"NVIDIA A10": (125.0, 31.2),
    r"NVIDIA RTX A6000": (154.8, 38.7),
    r"NVIDIA GeForce RTX 4090": (165.2, 82.6),
    r"NVIDIA GeForce RTX 3090": (71.0, 35.6),
}


def datasheet_rate(device_name: str, dtype: str) -> float | None:
    peaks = next((peaks for name, peaks in PEAK_TFLOPS.items() if re.fullmatch(name, device_name)), None)
    return peaks[dtype == "float32"] * 1e12 if peaks else None
