"""What the Hopper matmuls and cuBLAS's lose while another kernel holds some SMs, as a collective of NCCL does.

  python -m benchmarks.busy_sms

It is a simulation: the other kernel only waits, and moves no bytes. The matmuls are the forward pass of Llama-3.1-8B's
MLP at 4,096 tokens, without adapters. It prints a Markdown table of median times.
"""

import statistics
import sys
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from peftbench.addons.fused import hopper, low_rank
from peftbench.addons.fused.activation import SWIGLU

TOKENS = 4096
HIDDEN = 4096
INTERMEDIATE = 14336
HELD_SMS = 16
HOLDS = {"alone": 0, "a hold of 1 ms": 1_000_000, "held throughout": 6_000_000}  # Nanoseconds, head start included.
HEAD_START = 400_000  # Cycles, or about 0.2 ms, after which the other kernel surely has its SMs.
REPEATS = 25


@triton.jit(do_not_specialize=["nanoseconds"])
def hold_kernel(nanoseconds: tl.tensor) -> None:
    start = globaltimer()
    now = start
    while now - start < nanoseconds:
        now = globaltimer()


def passes() -> dict[str, Callable[[], object]]:
    def draw(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) * columns**-0.5

    x = draw(TOKENS, HIDDEN)
    weights = [draw(INTERMEDIATE, HIDDEN) for _ in range(2)]
    down = draw(HIDDEN, INTERMEDIATE)
    outs = [x.new_empty(TOKENS, INTERMEDIATE) for _ in weights]

    def on_cublas() -> torch.Tensor:
        gate, up = (x @ weight.T for weight in weights)
        return low_rank.swiglu(gate, up)[0] @ down.T

    def on_ours() -> torch.Tensor:
        hidden, _ = hopper.gate_and_up(x, weights, outs, hopper.Adapters(), SWIGLU)
        return hopper.sum_of_products([(hidden, down)], None, transposed=False)

    return {"cuBLAS": on_cublas, "the Hopper matmuls": on_ours}


def milliseconds(work: Callable[[], object], hold: int, other_stream: torch.cuda.Stream) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(other_stream):
        hold_kernel[(HELD_SMS,)](hold, num_warps=16)
    torch.cuda._sleep(HEAD_START)  # noqa: SLF001  # It has no public name.
    start.record()
    work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def table(works: dict[str, Callable[[], object]]) -> str:
    other_stream = torch.cuda.Stream()
    times: dict[tuple[str, int], list[float]] = {(name, hold): [] for name in works for hold in HOLDS.values()}
    for _ in range(REPEATS):
        for (name, hold), found in times.items():
            found.append(milliseconds(works[name], hold, other_stream))
    lines = [f"| ms | {' | '.join(HOLDS)} |", "|---|" + "--:|" * len(HOLDS)]
    for name in works:
        medians = (f"{statistics.median(times[name, hold]):.2f}" for hold in HOLDS.values())
        lines.append(f"| {name} | {' | '.join(medians)} |")
    return "\n".join(lines)


def main() -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("This times kernels for Hopper, so it needs an H100 or an H200.")
    print(table(passes()))


if __name__ == "__main__":
    main()
