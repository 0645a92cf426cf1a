"""Hold the peak memory that `peftbench plan` estimates to that of real runs on this GPU.

  python -m benchmarks.plan_accuracy
  python -m benchmarks.plan_accuracy "--model meta-llama/Llama-3.1-8B --mbs 2 --seq-length 2048" "--mbs 8 --fast"

Each argument is the flags of one job. It prints a Markdown table. The status is 1 if a job failed or is over 5% off.
"""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from peftbench.core.text import size_text

JOBS = (
    "--model meta-llama/Llama-3.2-1B --method full --mbs 4 --seq-length 1024",
    "--model meta-llama/Llama-3.1-8B --seq-length 8192 --gradient-checkpointing --loss chunked",
    "--model microsoft/Phi-3-mini-4k-instruct --seq-length 4096 --lora-dropout 0.05",
    "--model meta-llama/Llama-3.1-8B --method full --seq-length 2048 --simulate-world-size 8",
    "--model meta-llama/CodeLlama-34b-Instruct-hf --seq-length 1024 --simulate-world-size 8",
)
TOLERANCE = 0.05


def result_of(command: str, flags: str) -> Any:
    arguments = [sys.executable, "-m", "peftbench", command, "--max-steps=4", *shlex.split(flags), "--output=-"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        print(f"{command} {flags}\n{done.stderr[-1000:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout)


def main() -> int:
    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        return 0
    jobs = sys.argv[1:] or JOBS
    good = True
    print("| job | estimated | measured | error |\n|---|---|---|---|")
    with ThreadPoolExecutor(2) as pool:  # Plans need no GPU, so they go beside the runs.
        plans = [pool.submit(result_of, "plan", flags) for flags in jobs]
        for flags, planned in zip(jobs, plans, strict=True):
            run = result_of("run", flags)
            plan = planned.result()
            estimated = plan["job"]["peak_bytes"] if plan else None
            measured = run["memory"]["peak_allocated_bytes"] if run else None
            error = estimated / measured - 1 if estimated and measured else None
            good &= error is not None and abs(error) <= TOLERANCE
            sizes = " | ".join(size_text(size) if size else "none" for size in (estimated, measured))
            print(f"| `{flags}` | {sizes} | {'' if error is None else f'{error:+.1%}'} |", flush=True)
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
