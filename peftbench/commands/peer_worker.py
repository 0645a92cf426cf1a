"""One turn of `peftbench peers`, in a process of its own: `python peer_worker.py FOLDER NAME`.

It reads FOLDER/job.json and writes FOLDER/turn.json. A peer's interpreter need not have peftbench, and Unsloth must
be imported before transformers, so each function imports what it needs.
"""

import contextlib
import gc
import importlib.metadata
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Loop = tuple[Any, Callable[[int], Any]]  # The model, and a function that does that step and returns its loss.
PACKAGES = ("torch", "transformers", "peft", "triton", "liger-kernel", "unsloth", "xformers", "flash-attn")


def clock(job: Job) -> float:
    import torch

    if job["device"] == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def write_checkpoint(job: Job) -> Job:
    """Random weights for every contender to load, and a byte tokenizer, since Unsloth loads one."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(job["seed"] % 2**32)
    config = transformers.AutoConfig.from_pretrained(job["model"])
    with torch.device(job["device"]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job["dtype"]))
    model.save_pretrained(job["model"])
    words = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(job["model"])
    return {}


def matmul_rate(job: Job) -> Job:
    """Square matmuls on random data. The first half of the time lets the card settle at its power limit."""
    import torch

    size, seconds = (8192, 2.0) if job["device"] == "cuda" else (512, 0.1)
    left, right = torch.randn(2, size, size, device=job["device"], dtype=getattr(torch, job["dtype"]))
    for _ in range(2):
        count, start = 0, clock(job)
        while (spent := clock(job) - start) < seconds:
            for _ in range(50):
                left @ right.T
            count += 50
    name = torch.cuda.get_device_name() if job["device"] == "cuda" else "CPU"
    return {"flops_per_second": count * 2 * size**3 / spent, "device_name": name}


def plain_loop(model: Any, job: Job, autocast: bool = False) -> Loop:
    import numpy as np
    import torch

    dtype, batches = getattr(torch, job["dtype"]), torch.from_numpy(np.load(job["tokens"])).to(job["device"])
    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.data = parameter.data.to(dtype)
    optimizer = torch.optim.AdamW(trainable, job["lr"], fused=True)

    def step(number: int) -> Any:
        with torch.autocast(job["device"], dtype) if autocast else contextlib.nullcontext():
            loss = model(input_ids=batches[number], labels=batches[number], use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, step


def lora_settings(job: Job) -> Job:
    names = {"r": "lora_rank", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "target_modules": "targets"}
    return {theirs: job[ours] for theirs, ours in names.items()}


def with_peft(loader: Any, job: Job) -> Any:
    import peft
    import torch

    model = loader.from_pretrained(
        job["model"], dtype=getattr(torch, job["dtype"]), attn_implementation="sdpa", device_map=job["device"]
    )
    if job["gradient_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora_settings(job)))


def stock(job: Job) -> Loop:
    import transformers

    return plain_loop(with_peft(transformers.AutoModelForCausalLM, job), job)


def liger(job: Job) -> Loop:
    from liger_kernel.transformers import AutoLigerKernelForCausalLM

    model = with_peft(AutoLigerKernelForCausalLM, job)
    if not any(type(module).__module__.startswith("liger_kernel") for module in model.modules()):
        raise ValueError(f"Liger has no kernels for {model.config.model_type}")
    return plain_loop(model, job)


def liger_compiled(job: Job) -> Loop:
    import torch

    model, step = liger(job)
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # Otherwise the remaining blocks run in eager.
    for block in model.get_base_model().base_model.layers:
        block.forward = torch.compile(block.forward, dynamic=False)
    return model, step


def unsloth(job: Job) -> Loop:
    from unsloth import FastLanguageModel  # isort: skip
    import torch

    recompute = {"use_gradient_checkpointing": job["gradient_checkpointing"]}
    dtype = getattr(torch, job["dtype"])
    model, _ = FastLanguageModel.from_pretrained(
        job["model"], max_seq_length=job["seq_length"], dtype=dtype, load_in_4bit=False, **recompute
    )
    model = FastLanguageModel.get_peft_model(model, **lora_settings(job), **recompute)
    FastLanguageModel.for_training(model, **recompute)
    return plain_loop(model, job, autocast=True)  # As its trainer does.


@contextlib.contextmanager
def ours(job: Job, flags: list[str], found: Job) -> Iterator[Loop]:
    """The script's own step, which also copies its batch to the device and takes the gradient norm."""
    sys.path.insert(0, job["script_folder"])
    from peftbench.core.command_line import parse_options, recipe_flags
    from peftbench.core.prepare import ready_to_train
    from peftbench.core.resolve import choose_fast, resolve_options
    from peftbench.core.steps import Loop as TrainingLoop

    argv = [*job["flags"], *flags]
    options = resolve_options(parse_options(argv))
    if options.fast:
        options = choose_fast(options, argv)
    found["recipe"] = recipe_flags(options)
    with ready_to_train(options) as (trainer, data, world):
        loop = TrainingLoop.start(trainer, data, world)
        yield trainer.model, lambda number: loop.step(number).loss


def take_turn(job: Job, name: str) -> Job:
    peers = {"stock": stock, "liger": liger, "liger-compiled": liger_compiled, "unsloth": unsloth}
    found: Job = {}
    with contextlib.ExitStack() as stack:
        model, step = peers[name](job) if name in peers else stack.enter_context(ours(job, job["recipes"][name], found))
        import torch

        losses, on_gpu = [step(0)], job["device"] == "cuda"
        gc.collect()
        if on_gpu:  # From the second step on, which has the optimizer's state and in which a graph is recorded.
            torch.cuda.reset_peak_memory_stats()
        losses += map(step, range(1, job["skip_iters"]))
        marks = [clock(job)]
        for number in range(job["skip_iters"], job["max_steps"]):
            losses.append(step(number))
            marks.append(time.perf_counter())
        found["seconds"] = clock(job) - marks[0]
    found["longest_call_seconds"] = max(end - start for start, end in itertools.pairwise(marks))
    found["losses"] = [float(loss) for loss in losses]
    found["peak_allocated_bytes"] = torch.cuda.max_memory_allocated() if on_gpu else None
    found["parameters_trainable"] = sum(p.numel() for p in model.parameters() if p.requires_grad)
    found["adapters_unmoved"] = sum(not p.any() for key, p in model.named_parameters() if ".lora_B." in key)
    counters = importlib.import_module("torch._dynamo.utils").counters
    found |= {"graphs": counters["stats"]["unique_graphs"], "graph_breaks": sum(counters["graph_break"].values())}
    if name == "liger-compiled" and not found["graphs"]:
        raise RuntimeError("torch.compile compiled nothing")
    found["versions"] = {}
    for package in PACKAGES:
        if package.replace("-", "_") in sys.modules:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found["versions"][package] = importlib.metadata.version(package)
    return found


def main(folder: Path, name: str) -> None:
    job, chores = json.loads((folder / "job.json").read_text()), {"checkpoint": write_checkpoint, "matmul": matmul_rate}
    try:
        found = {"status": "ok"} | (chores[name](job) if name in chores else take_turn(job, name))
    except Exception as error:  # A peer may fail in any way, and the others still get their turns.
        sys.excepthook(type(error), error, error.__traceback__)
        absent = isinstance(error, ModuleNotFoundError) and error.name in ("unsloth", "liger_kernel")
        text = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        found = {"status": "absent" if absent else "failed", "error": text}
    (folder / "turn.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
