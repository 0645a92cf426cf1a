"""One turn of `peftbench peers`, in a process of its own: `python peer_worker.py FOLDER NAME`.

It reads FOLDER/job.json and writes FOLDER/turn.json. A peer's interpreter need not have peftbench, and Unsloth must
be imported before transformers, so each function imports what it needs.
"""

import contextlib
import gc
import importlib.metadata
import importlib.util
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

if __package__:
    from . import peer_axolotl, peer_batches, peer_chores
else:  # As a script, whose folder `python -I` leaves off the path.
    sys.path.append(str(Path(__file__).parent))
    import peer_axolotl  # type: ignore[no-redef]
    import peer_batches  # type: ignore[no-redef]
    import peer_chores  # type: ignore[no-redef]

Job = dict[str, Any]
Loop = tuple[Any, Callable[[int], Any]]  # The model, and a function that does that step and returns its loss.
PACKAGES = (
    "torch",
    "transformers",
    "peft",
    "triton",
    "liger-kernel",
    "unsloth",
    "axolotl",
    "xformers",
    "flash-attn",
    "bitsandbytes",
)
# Released names.
clock = peer_chores.clock
write_checkpoint = peer_chores.write_checkpoint
matmul_rate = peer_chores.matmul_rate


class Unsupported(Exception):
    """The peer has no kernels for this model, so that its turn would only repeat stock's."""


def plain_loop(model: Any, job: Job, autocast: bool = False) -> Loop:
    import torch

    dtype = getattr(torch, job["dtype"])
    batches = peer_batches.read_batches(job)
    model.train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.data = parameter.data.to(dtype)
    optimizer = torch.optim.AdamW(trainable, job["lr"], fused=True)

    def step(number: int) -> Any:
        with torch.autocast(job["device"], dtype) if autocast else contextlib.nullcontext():
            loss = model(**batches[number], use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, step


def lora_settings(job: Job) -> Job:
    return {
        "r": job["lora_rank"],
        "lora_alpha": job["lora_alpha"],
        "lora_dropout": job["lora_dropout"],
        "target_modules": job["targets"],
    }


def load_base(loader: Any, job: Job) -> Any:
    import torch
    import transformers

    dtype = getattr(torch, job["dtype"])
    settings = {"dtype": dtype, "attn_implementation": job.get("attention", "sdpa"), "device_map": job["device"]}
    if job.get("method") == "qlora":
        settings["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    return loader.from_pretrained(job["model"], **settings)


def add_adapters(model: Any, job: Job) -> Any:
    import peft

    if job["gradient_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    parameters = job.get("parameters") or None
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_parameters=parameters, **lora_settings(job))
    return peft.get_peft_model(model, config)


def with_peft(loader: Any, job: Job) -> Any:
    return add_adapters(load_base(loader, job), job)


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
    # Otherwise the remaining blocks run in eager. It has no public name, and this file cannot import a compat module.
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # noqa: SLF001
    for block in model.get_base_model().base_model.layers:
        block.forward = torch.compile(block.forward, dynamic=False)
    return model, step


def unsloth(job: Job) -> Loop:
    from unsloth import FastLanguageModel  # isort: skip
    import torch

    recompute = {"use_gradient_checkpointing": "unsloth" if job.get("offloads") else job["gradient_checkpointing"]}
    model, _ = FastLanguageModel.from_pretrained(
        job["model"],
        max_seq_length=job["seq_length"] * (job["mbs"] if job.get("packing") else 1),
        dtype=getattr(torch, job["dtype"]),
        load_in_4bit=job.get("method") == "qlora",
        **recompute,
    )
    settings = lora_settings(job)
    if job.get("parameters"):  # It takes the names of an MLP's layers for the experts.
        settings["target_modules"] = [*job["targets"], "gate_proj", "up_proj", "down_proj"]
    model = FastLanguageModel.get_peft_model(model, **settings, **recompute)
    FastLanguageModel.for_training(model, **recompute)
    return plain_loop(model, job, autocast=True)  # As its trainer does.


def axolotl(job: Job, found: Job) -> Loop:
    """It adds the kernels that it runs to the turn's answer, `found`."""
    patches = peer_axolotl.Patches(job["model"])
    import transformers

    patches.before_load()
    base = load_base(transformers.AutoModelForCausalLM, job)
    patches.after_load(base)
    model = add_adapters(base, job)
    patches.after_lora(model)
    found["kernels"] = patches.kernels(model)
    if not found["kernels"]:
        raise Unsupported(f"Axolotl has no kernels for these adapters on {model.config.model_type}.")
    return plain_loop(model, job)


@contextlib.contextmanager
def ours(job: Job, flags: list[str], found: Job) -> Iterator[Loop]:
    """The script's own step, which also copies its batch to the device and takes the gradient norm.

    It adds the recipe that it runs to the turn's answer, `found`.
    """
    sys.path.insert(0, job["script_folder"])
    from peftbench.core.command_line import parse_options, recipe_flags
    from peftbench.core.fast import choose_fast
    from peftbench.core.prepare import ready_to_train
    from peftbench.core.resolve import resolve_options
    from peftbench.core.steps import Loop as TrainingLoop

    argv = [*job["flags"], *flags]
    options = resolve_options(parse_options(argv))
    if options.fast:
        options = choose_fast(options, argv)
    found["recipe"] = recipe_flags(options)
    with ready_to_train(options) as (trainer, data, world):
        loop = TrainingLoop.start(trainer, data, world)
        yield trainer.model, lambda number: loop.step(number).loss


PEERS = {"stock": stock, "liger": liger, "liger-compiled": liger_compiled, "unsloth": unsloth}
PEERS["unsloth-offload"] = unsloth
CHORES = {"checkpoint": write_checkpoint, "matmul": matmul_rate}


def time_steps(job: Job, step: Callable[[int], Any]) -> Job:
    """The warm-up, and then the timed steps between two syncs."""
    import torch

    losses = [step(0)]
    gc.collect()
    if job["device"] == "cuda":  # From the second step on, which has the optimizer's state and records any graph.
        torch.cuda.reset_peak_memory_stats()
    for number in range(1, job["skip_iters"]):
        losses.append(step(number))
    marks = [clock(job)]
    for number in range(job["skip_iters"], job["max_steps"]):
        losses.append(step(number))
        marks.append(time.perf_counter())
    seconds = clock(job) - marks[0]
    return {
        "seconds": seconds,
        "longest_call_seconds": max(end - start for start, end in itertools.pairwise(marks)),
        "losses": [float(loss) for loss in losses],
    }


def work_done(model: Any, job: Job) -> Job:
    """The peak memory, and what shows whether a contender did the job that it claims."""
    import torch

    counters = torch._dynamo.utils.counters  # noqa: SLF001  # They have no public name either.
    return {
        "peak_allocated_bytes": torch.cuda.max_memory_allocated() if job["device"] == "cuda" else None,
        "parameters_trainable": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "adapters_unmoved": sum(not weight.any() for name, weight in model.named_parameters() if ".lora_B." in name),
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
    }


def imported_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        if package.replace("-", "_") in sys.modules:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
    if version := getattr(sys.modules.get("fla"), "__version__", None):  # Unsloth's own copy has no metadata.
        versions["flash-linear-attention"] = version
    return versions


def job_for(name: str, job: Job) -> Job:
    """With the settings that are that contender's own."""
    if name.startswith("unsloth"):
        return job | {"offloads": name == "unsloth-offload", "gives_lengths": True, "autocast": True}
    has_flash = job["device"] == "cuda" and importlib.util.find_spec("flash_attn")
    if job.get("packing") and job.get("attention") == "sdpa" and has_flash:
        return job | {"attention": "flash_attention_2"}
    return job


def recipe_followed(model: Any, job: Job) -> Job:
    """Of a peer. Ours has its own tests and probes."""
    found: Job = {}
    if job.get("method") == "qlora":
        found["layers_in_4_bits"] = sum(type(weight).__name__ == "Params4bit" for weight in model.parameters())
    if job.get("packing"):
        found["leak_between_documents"] = peer_batches.leak_between_documents(model, job)
        has_varlen = any(name in sys.modules for name in ("flash_attn", "xformers"))
        found["dense_mask"] = not has_varlen and not job.get(
            "gives_lengths"
        )  # Unsloth then takes a document at a time.
    return found


def take_turn(job: Job, name: str) -> Job:
    job = job_for(name, job)
    turn: Job = {"timed_tokens": job["timed_tokens"]} if "timed_tokens" in job else {}
    with contextlib.ExitStack() as stack:
        if name in PEERS:
            model, step = PEERS[name](job)
        elif name == "axolotl":
            model, step = axolotl(job, turn)
        else:
            model, step = stack.enter_context(ours(job, job["recipes"][name], turn))
        turn |= time_steps(job, step)
    turn |= work_done(model, job)
    if "recipe" not in turn:
        turn |= recipe_followed(model, job)
    has_delta_rule = any(type(module).__name__.endswith("GatedDeltaNet") for module in model.modules())
    if has_delta_rule and "fla" not in sys.modules and "fused" not in turn.get("recipe", ()):
        turn["slow_linear_attention"] = True
    if name == "liger-compiled" and not turn["graphs"]:
        raise RuntimeError("torch.compile compiled nothing")
    return turn | {"versions": imported_versions()}


def main(folder: Path, name: str) -> None:
    job = json.loads((folder / "job.json").read_text())
    answer: Job = {"status": "ok"}
    try:
        answer |= CHORES[name](job) if name in CHORES else take_turn(job, name)
    except Unsupported as error:
        answer = {"status": "unsupported", "error": str(error)}
    except Exception as error:  # A peer may fail in any way, and the others still get their turns.
        sys.excepthook(type(error), error, error.__traceback__)
        absent = isinstance(error, ModuleNotFoundError) and error.name in ("unsloth", "liger_kernel", "axolotl")
        message = " ".join(str(error).split())[:300]
        answer = {"status": "absent" if absent else "failed", "error": f"{type(error).__name__}: {message}"}
    (folder / "turn.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
