"""Does it cost speed to give the weights memory after sharding them, instead of before?

  python -m benchmarks.materialise_order --model meta-llama/Llama-3.1-8B --seq-length 4096

It takes the script's flags, and runs one simulated rank of eight in each order, forwards and then backwards. A third
case sets every weight to zero, as fresh memory often is when nothing initialises it. The whole model must fit.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.distributed as dist

from peftbench.core.command_line import parse_options
from peftbench.core.environment import new_report
from peftbench.core.memory import forget_peaks
from peftbench.core.model.weights import materialise
from peftbench.core.output import set_up_logs, stdout_to_stderr
from peftbench.core.parallel.sharding import shard
from peftbench.core.parallel.world import join_world
from peftbench.core.resolve import resolve_options
from peftbench.core.run import run
from peftbench.core.text import size_text

SHARD_LAST = "materialise, then shard"
ZEROS = "shard, then zeros"
CASES = ("shard, then materialise", SHARD_LAST, ZEROS)


@contextlib.contextmanager
def reordered(case: str) -> Iterator[None]:
    held: list[Any] = []

    def after(model: Any, *arguments: Any) -> None:
        materialise(model, *arguments)
        for sharding in held:
            shard(*sharding)
        held.clear()
        if case == ZEROS:
            with torch.no_grad():
                for weight in model.parameters():
                    weight.zero_()

    shard_now_or_later = (lambda *call: held.append(call)) if case == SHARD_LAST else shard
    with patch.multiple("peftbench.core.trainer", materialise=after, shard=shard_now_or_later):
        yield


def main() -> None:
    options = resolve_options(parse_options(["--simulate-world-size=8", "--max-steps=20", *sys.argv[1:]]))
    set_up_logs(options.verbose)
    world = join_world(options)
    print("| order | tokens/s/GPU | 95% interval | peak allocated | set-up peak |\n" + "|---" * 5 + "|")
    for case in (*CASES, *reversed(CASES)):
        forget_peaks(world.device)
        with reordered(case), stdout_to_stderr():
            report = new_report(options)
            run(options, world, report, 0.0)
        speed = report.result["throughput"]
        memory = cast(Any, report.result["memory"])
        interval = f"{speed['ci95_low']:,.0f} to {speed['ci95_high']:,.0f}" if speed["ci95_high"] else ""
        peaks = " | ".join(
            size_text(memory[k]) if memory[k] else "" for k in ("peak_allocated_bytes", "setup_peak_bytes")
        )
        print(f"| {case} | {speed['tokens_per_second_per_gpu']:,.0f} | {interval} | {peaks} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
