"""What packing, QLoRA and activation offload cost and save on a GPU, and a typical job from a Parquet file.

  python -m benchmarks.own_jobs --out results
  python -m benchmarks.own_jobs --out results --only packing

Each run has a process of its own. It prints Markdown tables, and keeps the results and logs in --out.
"""

import argparse
import json
import pydoc_data.topics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
import transformers

from peftbench.core.flags import Json
from peftbench.core.provenance import script_path
from peftbench.core.text import size_text

QWEN = "--model deepseek-ai/DeepSeek-R1-Distill-Qwen-7B --seq-length 4096 --max-steps 20 --skip-iters 3"
LLAMA = "--model meta-llama/Llama-3.1-8B --mbs 2 --seq-length 4096 --loss chunked --max-steps 6"
PHI = (
    "--model microsoft/Phi-3-mini-4k-instruct --lora-rank 32 --lora-alpha 64 --lora-targets qkv_proj,o_proj "
    "--dataset DATA/text.parquet --tokenizer DATA --packing --seq-length 4096 --mbs 2 --grad-acc-steps 16 "
    "--gradient-checkpointing --jit-backend inductor --loss chunked --max-steps 5 --skip-iters 1"
)
PACKED = "--packing --dataset DATA/ids.parquet"
RECOMPUTED = "--gradient-checkpointing"
GROUPS = {  # The job, and pairs of a baseline's flags and what is added to them.
    "packing": (QWEN, [(recipe, PACKED) for recipe in ("", "--jit-backend inductor", "--fast")]),
    "memory": (LLAMA, [(RECOMPUTED, "--method qlora"), (RECOMPUTED, "--activation-offload")]),
    "offload": (f"{LLAMA} --mbs 1", [("", "--activation-offload")]),
    "parquet": (PHI, [("", "")]),
}


def write_data(folder: Path) -> None:
    """Random documents of 50 to 1,000 tokens; and Python's help topics, with a tokenizer trained on them."""
    random = np.random.default_rng(0)
    ids = [random.integers(32000, size=length) for length in random.integers(50, 1001, 1000)]
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": ids}), folder / "ids.parquet")
    words = " ".join(pydoc_data.topics.topics.values()).split()
    spans = zip(random.integers(len(words) - 800, size=3000), random.integers(40, 800, 3000), strict=True)
    texts = [" ".join(words[start : start + length]) for start, length in spans]
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(texts)), "content": texts}), folder / "text.parquet")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator([" ".join(words)], tokenizers.trainers.BpeTrainer(show_progress=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def measure(flags: str, data: str, file: Path) -> Json:
    command = [sys.executable, str(script_path()), *flags.replace("DATA", data).split(), "--output", str(file)]
    with file.with_suffix(".log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log)
    return json.loads(file.read_text())


def row(flags: str, result: Json, baseline: Json) -> str:
    cells = [f"`{flags}`" if flags else "the job", str(result["error"])]
    if result["status"] == baseline["status"] == "ok":
        speed, before = (one["throughput"]["tokens_per_second_per_gpu"] for one in (result, baseline))
        timed = [step for step in result["steps"] if not step["warmup"]]
        tokens = sum(step["tokens"] for step in timed)
        slots = sum(step["slots"] for step in timed)
        memory = result["memory"]
        sizes = (
            memory["peak_allocated_bytes"] or 0,
            memory["by_component"]["weights_bytes"],
            memory["host_peak_bytes"],
        )
        cells[1:] = [f"{speed:,.0f}", f"{speed / before:.3f}", f"{tokens / slots:.1%}", *map(size_text, sizes)]
        cells.append(", ".join([one["code"] for one in result["warnings"]] + result["compile"]["fallbacks"]))
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    options = parser.parse_args()
    failed = False
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as data:
        write_data(Path(data))
        for name in options.only:
            job, pairs = GROUPS[name]
            results: dict[str, Json] = {}
            print(f"\n{job}\n\n| flags | tokens/s | ratio | tokens in slots | peak | weights | host peak | warnings |")
            print("|---" * 8 + "|")
            for base, more in pairs:
                for flags in (base, f"{base} {more}".strip()):
                    if flags not in results:
                        results[flags] = measure(f"{job} {flags}", data, options.out / f"{name}-{len(results)}.json")
                        print(row(flags, results[flags], results[base]), flush=True)
            failed |= any(result["status"] != "ok" for result in results.values())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
