"""Drives the script's own functions for one step, and hands back what a result file does not hold.

As a program under torchrun: `harness.py FOLDER FLAGS...` saves one file for each string of flags.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
SCRIPT = str(ROOT / "benchmark_peft.py")

import benchmark_peft as b  # noqa: E402

# The torch executor takes seconds where torchcompile takes half a minute, so torchcompile gets fewer cases.
BACKENDS = ["eager", "inductor", "thunder --thunder-executors torch", "thunder+jit --thunder-executors torch"]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None


def codes(result):
    return [warning["code"] for warning in result["warnings"]]


def options_for(flags):
    return b.resolve_options(b.parse_options(f"--device cpu --model tiny --seq-length 32 {flags}".split()))


def whole(tensor):
    """Independent of the script's `unsharded`, and like it free of `full_tensor`."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, tensor.to_local().detach().clone())
    return torch.cat(shards)


@contextlib.contextmanager
def built(flags, world=None, nonzero_adapters=True):
    options = options_for(flags)
    with contextlib.ExitStack() as stack:
        if world is None:
            world = b.join_world(options)
            if world.store is not None:
                stack.callback(dist.destroy_process_group)
        plan, data, _ = b.prepare(options, world, b.new_report(options))
        with b.compiler_settings(options):
            trainer = b.build_trainer(plan, world, nonzero_adapters)
            b.compile_ahead(trainer, data, world)
            yield trainer, data, world


class CountReductions(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "reduce" in str(func)
        return func(*args, **kwargs or {})


def saved_bytes(trainer, batch):
    """The bytes that a forward pass keeps for the backward pass, weights aside."""
    kept = {}

    def pack(tensor):
        if batch.input_ids.shape[1] in tensor.shape or batch.input_ids.numel() in tensor.shape:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = trainer.root(batch.input_ids, batch.labels, batch.mask)
    loss.backward()
    trainer.model.zero_grad()
    return sum(kept.values())


def first_step(flags, world=None):
    with built(flags, world) as (trainer, data, world):
        options, gradients = data.options, {}
        weights = {name: whole(parameter) for name, parameter in trainer.model.named_parameters()}
        kept = saved_bytes(trainer, next(data.step(0, world)))
        optimizer = torch.optim.SGD(trainer.trainable().values())
        optimizer.step = lambda: gradients.update({name: whole(p.grad) for name, p in trainer.trainable().items()})
        counter = CountReductions()
        with counter if options.jit_backend == "eager" else contextlib.nullcontext():
            step = b.train_step(trainer, optimizer, data, world, b.tqdm(disable=True), 0)
        return b.merge_ranks([step], 0.0, 0, world, options)[0] | {
            "weights": weights,
            "adapters": {name: weight for name, weight in weights.items() if "lora_" in name},
            "gradients": gradients,
            "saved_bytes": kept,
            "reductions": counter.count,
            "compile": trainer.compiler.describe(),
        }


def torchrun(ranks, *arguments, **how):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc_per_node={ranks}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **how)


def on_ranks(ranks, folder, cases):
    """`first_step` for each of `cases`, a dict of flag strings, in one launch."""
    done = torchrun(ranks, __file__, folder, *(f" {flags}" for flags in cases.values()))
    assert done.returncode == 0, done.stderr[-4000:]
    return {key: torch.load(folder / f"{index}.pt") for index, key in enumerate(cases)}


if __name__ == "__main__":
    shared_world = b.join_world(options_for(""))
    for index, case in enumerate(sys.argv[2:]):
        found = first_step(case, shared_world)
        if shared_world.rank == 0:
            torch.save(found, Path(sys.argv[1]) / f"{index}.pt")
    shared_world.synchronize()  # A gloo thread that still holds Python tensors at exit aborts the process.
    dist.destroy_process_group()
