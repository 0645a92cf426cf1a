"""Run the bare loop and each recipe in a process of its own with cold compile caches, and hold them to the targets.

  python -m benchmarks.backends --out results
  python -m benchmarks.backends --out results --only eager,fast --seq-length 2048

It prints two Markdown tables, and keeps each run's result and log in --out. The status is 1 if a run failed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from peftbench.core.command_line import parse_options
from peftbench.core.flags import as_flags, name_list
from peftbench.core.model.config import load_config
from peftbench.core.options import FAST_RECIPE
from peftbench.core.provenance import script_path
from peftbench.core.text import size_text

RECIPES = {
    "eager": [],
    "fsdp2": ["--strategy", "fsdp2"],
    "inductor": ["--jit-backend", "inductor"],
    "chunked": as_flags(FAST_RECIPE),  # What --fast is in a lone copy.
    "fast": ["--fast"],
    "thunder": ["--jit-backend", "thunder"],
}
COMPILED = ("inductor", "chunked", "fast", "thunder")
SPEED = "throughput.tokens_per_second_per_gpu"
MEMORY = "memory.peak_allocated_bytes"
# What is measured, its key, its run, the run that it is divided by, and its bounds.
TARGETS = [
    ("eager speed over the bare loop's", SPEED, "eager", "bare", 0.98, 1.02),
    ("`--fast` speed over eager's", SPEED, "fast", "eager", 1.3, None),
    ("`--fast` memory over eager's", MEMORY, "fast", "eager", None, 1.0),
    ("a lone copy's `--fast` speed over eager's", SPEED, "chunked", "eager", 1.3, None),
    ("a lone copy's `--fast` memory over eager's", MEMORY, "chunked", "eager", None, 1.0),
    ("Thunder speed over eager's", SPEED, "thunder", "eager", 1.0, None),
    ("one-rank FSDP2 speed over eager's", SPEED, "fsdp2", "eager", 0.95, 1.05),
    ("seconds to the first eager step", "timing.setup_seconds", "eager", None, None, 20),
    *((f"seconds to compile, {n}", "compile.seconds", n, None, None, 60) for n in COMPILED),
]
COLUMNS = {
    "tokens/s/GPU": (SPEED, "{:,.0f}".format),
    "95% from": ("throughput.ci95_low", "{:,.0f}".format),
    "to": ("throughput.ci95_high", "{:,.0f}".format),
    "MFU": ("throughput.mfu", "{:.1%}".format),
    "peak allocated": (MEMORY, size_text),
}


def measure(name: str, options: argparse.Namespace) -> dict[str, Any] | None:
    work = {key: vars(options)[key] for key in ("mbs", "seq_length", "max_steps", "skip_iters")}
    with tempfile.TemporaryDirectory() as scratch, (options.out / f"{name}.log").open("w") as log:
        if name == "bare":
            config, _ = load_config(parse_options(["--model", options.model]))
            config.save_pretrained(scratch)
            program = [str(Path(__file__).with_name("bare_loop.py")), scratch]
        else:
            program = [str(script_path()), "--model", options.model, "--output", "-", *RECIPES[name]]
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor", "TRITON_CACHE_DIR": f"{scratch}/triton"}
        command = [sys.executable, *program, *as_flags(work)]
        done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, stderr=log, text=True)
    (options.out / f"{name}.json").write_text(done.stdout)
    print(f"{name}: exit status {done.returncode}, log in {log.name}", file=sys.stderr)
    return json.loads(done.stdout) if done.returncode == 0 else None


def target_text(low: float | None, high: float | None) -> str:
    if low is None:
        return f"at most {high}"
    return f"at least {low}" if high is None else f"{low} to {high}"


def tables(results: dict[str, Any]) -> str:
    def read(name: str, key: str) -> Any:
        section, field = key.split(".")
        return (results.get(name) or {}).get(section, {}).get(field)

    lines = [f"| run | {' | '.join(COLUMNS)} | warnings and fallbacks |", "|---" * (len(COLUMNS) + 2) + "|"]
    for name, result in results.items():
        cells = ["" if read(name, key) is None else show(read(name, key)) for key, show in COLUMNS.values()]
        codes = [warning["code"] for warning in (result or {}).get("warnings", [])]
        cells.append(", ".join(codes + (read(name, "compile.fallbacks") or [])))
        label = f"{name} (failed)" if result is None else name
        lines.append(f"| {label} | {' | '.join(cells)} |")
    lines += ["", "| figure | measured | target | |", "|---" * 4 + "|"]
    for text, key, name, baseline, low, high in TARGETS:
        value = read(name, key)
        divisor = read(baseline, key) if baseline else 1
        target = target_text(low, high)
        if value is None or divisor is None:
            lines.append(f"| {text} | | {target} | not measured |")
        else:
            value /= divisor
            met = (low is None or value >= low) and (high is None or value <= high)
            lines.append(f"| {text} | {value:.{3 if baseline else 1}f} | {target} | {'met' if met else 'missed'} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="deepseek-ai/DeepSeek-R1-Distill-Qwen-7B")
    parser.add_argument("--only", type=name_list, default=["bare", *RECIPES])
    for flag, default in {"--mbs": 1, "--seq-length": 4096, "--max-steps": 20, "--skip-iters": 3}.items():
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    if unknown := set(options.only) - {"bare", *RECIPES}:
        parser.error(f"--only has {', '.join(sorted(unknown))}. Choose from bare, {', '.join(RECIPES)}.")
    options.out.mkdir(parents=True, exist_ok=True)
    results = {name: measure(name, options) for name in options.only}
    print(tables(results))
    return int(None in results.values())


if __name__ == "__main__":
    sys.exit(main())
