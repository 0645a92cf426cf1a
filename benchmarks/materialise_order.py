"""Does it cost speed to give the weights memory after sharding them, instead of before?

  python -m benchmarks.materialise_order --model meta-llama/Llama-3.1-8B --seq-length 4096

It takes the script's flags, and runs one simulated rank of eight in each order, forwards and then backwards. A third
case sets every weight to zero, as fresh memory often is when nothing initialises it. The whole model must fit.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

import benchmark_peft as b

CASES = ("shard, then materialise", "materialise, then shard", "shard, then zeros")


@contextlib.contextmanager
def reordered(case: str) -> Iterator[None]:
    shard, materialise, held = b.shard, b.materialise, list[Any]()

    def after(model: Any, *arguments: Any) -> None:
        materialise(model, *arguments)
        for sharding in held:
            shard(*sharding)
        held.clear()
        with torch.no_grad():
            for weight in model.parameters() if case == CASES[2] else ():
                weight.zero_()

    with patch.multiple(b, materialise=after, shard=(lambda *call: held.append(call)) if case == CASES[1] else shard):
        yield


def main() -> None:
    options = b.resolve_options(b.parse_options(["--simulate-world-size=8", "--max-steps=20", *sys.argv[1:]]))
    b.set_up_logs(options.verbose)
    world = b.join_world(options)
    print("| order | tokens/s/GPU | 95% interval | peak allocated | set-up peak |\n" + "|---" * 5 + "|")
    for case in (*CASES, *reversed(CASES)):
        b.forget_peaks(world.device)
        with reordered(case), b.stdout_to_stderr():
            b.run(options, world, report := b.new_report(options), 0.0)
        speed, memory = report.result["throughput"], report.result["memory"]
        interval = f"{speed['ci95_low']:,.0f} to {speed['ci95_high']:,.0f}" if speed["ci95_high"] else ""
        peaks = " | ".join(
            b.size_text(memory[k]) if memory[k] else "" for k in ("peak_allocated_bytes", "setup_peak_bytes")
        )
        print(f"| {case} | {speed['tokens_per_second_per_gpu']:,.0f} | {interval} | {peaks} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
