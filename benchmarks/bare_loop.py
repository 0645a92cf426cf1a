"""LoRA training in plain transformers and peft, timed by the wall clock: the yardstick for the script's eager figure.

  python benchmarks/bare_loop.py path/to/config.json --seq-length 4096

It shares no code with the script, on purpose.
"""

import argparse
import gc
import json
import time

import peft
import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    for flag, default in {"--mbs": 1, "--seq-length": 4096, "--max-steps": 20, "--skip-iters": 3}.items():
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize

    config = transformers.AutoConfig.from_pretrained(options.config)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    with torch.device("cuda" if on_gpu else "cpu"):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
        model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False).train()
        batches = torch.randint(config.vocab_size, (options.max_steps, options.mbs, options.seq_length))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    def train(batches: torch.Tensor) -> None:
        for ids in batches:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        wait()

    gc.collect()  # Otherwise the full collection that set-up has made due, about 0.3 s, lands in a timed step.
    train(batches[: options.skip_iters])
    start = time.perf_counter()
    train(batches[options.skip_iters :])
    rate = batches[options.skip_iters :].numel() / (time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    print(json.dumps({"throughput": {"tokens_per_second_per_gpu": rate}, "memory": {"peak_allocated_bytes": peak}}))


if __name__ == "__main__":
    main()
