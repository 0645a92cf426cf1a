"""Compare the loss curve of the fused kernels and of FP8 with the stock one. Stock with another seed gives the scale.

  python -m benchmarks.loss_curve --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset text.txt --seq-length 333

The flags go to the script. Learning is fast, at 1e-3, so that a wrong gradient would show within the 100 steps.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from peftbench.core import run


def losses(*flags: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "result.json"
        if status := run.main(["--load-weights", "--lr=1e-3", *sys.argv[1:], *flags, f"--output={output}"]):
            sys.exit(status)
        return np.array([step["loss"] for step in json.loads(output.read_text())["steps"]])


def main() -> None:
    curves = {"stock": losses(), "fused": losses("--kernels=fused"), "--fast": losses("--fast")}
    curves["--fast --fp8"] = losses("--fast", "--fp8", "--dtype=bfloat16")
    curves["stock, other adapters"] = losses("--seed=1")
    print("| run | first loss | last loss | mean gap to stock | largest gap |\n|---|---|---|---|---|")
    for name, curve in curves.items():
        gaps = abs(curve - curves["stock"])
        print(f"| {name} | {curve[0]:.4f} | {curve[-1]:.4f} | {gaps.mean():.4f} | {gaps.max():.4f} |")


if __name__ == "__main__":
    main()
