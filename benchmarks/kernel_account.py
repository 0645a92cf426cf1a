"""Where the GPU's time goes in a step of the fused kernels.

  python -m benchmarks.kernel_account --model deepseek-ai/DeepSeek-R1-Distill-Qwen-7B --seq-length 4096

It takes the script's flags, and prints a Markdown table. With --verbose, each kernel and shape has a row of its own.
Ten steps first bring the card to the clock that it can sustain. There is no CUDA graph, and a sync after each step.
"""

import sys
from collections import Counter, defaultdict
from typing import Any

from torch.profiler import ProfilerActivity, profile, schedule

from peftbench.core.command_line import parse_options
from peftbench.core.options import Options
from peftbench.core.output import set_up_logs
from peftbench.core.prepare import ready_to_train
from peftbench.core.resolve import resolve_options
from peftbench.core.steps import Loop, new_optimizer

WARM_UP = 10
PROFILED = 4
TRITON_PARTS = {
    "gate_up_matmul": "gate and up, with SwiGLU",
    "gate_up_backward_matmul": "down's backward pass, with SwiGLU's",
    "summed_matmuls": "other frozen matmuls, with adapters' terms",
    "swiglu_backward": "SwiGLU backward",
    "swiglu": "SwiGLU",
    "shrink": "adapters' thin matmuls",
    "shrink_backward": "adapters' thin matmuls",
    "masked_terms": "adapters' terms and residuals",
    "matmul": "experts' grouped matmuls",
    "outer": "gradients of the experts' adapters",
    "gating": "experts' activation",
    "attention_schedule": "attention",
    "attention_query_backward": "attention backward",
    "attention_key_backward": "attention backward",
    "norm": "norms",
    "rotate": "rotary embedding",
    "expand": "adapters' terms and residuals",
    "cross_entropy": "cross-entropy",
    "quantise": "quantising activations",
    "transpose": "transposing FP8 weights",
}


def classify(op: Any, kernel: str, rank: int) -> tuple[str, int]:
    """The part of the step that a kernel belongs to, and the op's FLOPs if it is a frozen matmul."""
    if op.name in ("aten::mm", "aten::addmm", "aten::addmm_", "aten::_scaled_mm"):
        first = 1 if "addmm" in op.name else 0  # Its bias comes before the factors.
        rows, inner = op.input_shapes[first]
        _, columns = op.input_shapes[first + 1]
        if min(inner, rows, columns) <= 3 * rank:
            return "adapters' thin matmuls", 0
        part = "frozen matmuls in FP8" if "scaled" in op.name else "frozen matmuls"
        return part, 2 * rows * inner * columns
    if "attention" in op.name:
        part = "attention backward" if "backward" in op.name else "attention"
        return part, 0
    return TRITON_PARTS.get(kernel.removesuffix("_kernel"), "optimizer, copies and the rest"), 0


def table(events: Any, options: Options) -> str:
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for op in events:
        for kernel in op.kernels:
            part, flops = classify(op, kernel.name, options.lora_rank)
            if options.verbose:
                part += f": {kernel.name[:70]} {op.name} {op.input_shapes[:3]}"
            is_main = kernel is max(op.kernels, key=lambda one: one.duration)  # A matmul may clear memory first.
            rows[part].update(microseconds=kernel.duration, launches=1, flops=flops if is_main else 0)
    rows["all kernels"] = sum(rows.values(), Counter())
    rows["all kernels"]["flops"] = 0  # Only the matmuls' are counted, so a rate would mislead.
    lines = ["| part | launches | ms a step | TFLOP/s |", "|---" * 4 + "|"]
    for part, row in sorted(rows.items(), key=lambda item: -item[1]["microseconds"]):
        rate = f"{row['flops'] / row['microseconds'] / 1e6:,.0f}" if row["flops"] else ""
        lines.append(
            f"| {part} | {row['launches'] // PROFILED:,} | {row['microseconds'] / PROFILED / 1e3:.2f} | {rate} |"
        )
    return "\n".join(lines)


def main() -> None:
    options = resolve_options(parse_options(["--kernels=fused", *sys.argv[1:]]))
    if options.device != "cuda":
        sys.exit("This lists CUDA kernels, so it needs a GPU. On a CPU, use benchmark_peft.py --profile.")
    set_up_logs(verbose=False)
    with ready_to_train(options) as (trainer, data, world):
        loop = Loop(trainer, data, world, new_optimizer(trainer, options))  # With no CUDA graph, which hides the ops.
        turns = schedule(wait=0, warmup=WARM_UP, active=PROFILED, repeat=1)
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], schedule=turns, record_shapes=True) as p:
            for number in range(WARM_UP + PROFILED):
                loop.step(number)
                world.synchronize()
                p.step()
    print(table(p.events(), options))


if __name__ == "__main__":
    main()
