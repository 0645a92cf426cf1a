"""A run's tensors to and from a step folder.

Each rank writes and reads only its own shards. Rank 0 then reads the weights back whole for the copy that peft or
transformers opens, so nothing is gathered on a device.
"""

import contextlib
import copy
import json
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from .folder import CheckpointError, Saved, begin, commit

STATE = "state"


class Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """The default pickles the folder's Path, and Python 3.12 cannot unpickle one of 3.13's."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save reports a full disk as an "unexpected pos".
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def rank_and_size(group: Any) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())


@contextlib.contextmanager
def together(group: Any, failed: str, remedy: str) -> Iterator[None]:
    """Wait for every rank. If the block failed on any, raise the same error on all."""
    cause: Any = None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage is deprecated")  # By DCP.
            yield
    except dcp.CheckpointException as error:
        cause = error.failures[min(error.failures)][0]
        if isinstance(cause, KeyboardInterrupt):  # DCP wraps even this.
            raise cause from None
    except Exception as error:
        cause = error
    text = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    problem = f"{failed}: {cause}" if isinstance(cause, CheckpointError) else f"{failed}: {text}. {remedy}"
    problems = [None if cause is None else problem] * rank_and_size(group)[1]
    if group is not None:
        dist.all_gather_object(problems, problems[0], group=group)
    if first := next(filter(None, problems), None):
        raise CheckpointError(first) from cause


def weight_names(model: Any) -> dict[Tensor, list[str]]:
    """The tensors to save, each with its names: a tied one has several. A frozen base is left alone."""
    if isinstance(model, peft.PeftModel):
        named = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    else:
        named = model.state_dict(keep_vars=True)
    names: dict[Tensor, list[str]] = {}
    for name, tensor in named.items():
        names.setdefault(tensor, []).append(name)
    return names


def adam_state(optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
    """Before its first step, what fused AdamW would start from."""
    return optimizer.state.get(parameter) or {
        "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def training_state(model: Any, optimizer: Any) -> tuple[dict[str, Tensor], dict[Tensor, dict[str, Tensor]]]:
    """Weights and optimizer state under their keys in the checkpoint, and the latter again by parameter."""
    adam = {p: adam_state(optimizer, p) for part in optimizer.param_groups for p in part["params"]}
    state = {}
    for tensor, (name, *_) in weight_names(model).items():
        state[f"model.{name}"] = tensor.detach()
        state |= {f"optimizer.{name}.{key}": value for key, value in adam.get(tensor, {}).items()}
    return state, adam


def random_state(rank: int, device: torch.device) -> dict[str, Tensor]:
    state = {f"rng.{rank}.cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state[f"rng.{rank}.cuda"] = torch.cuda.get_rng_state(device)
    return state


def export(path: Path, model: Any, ranks: int) -> None:
    if len(list((path / STATE).glob("*.distcp"))) < ranks:
        raise CheckpointError("rank 0 cannot see every rank's file. Choose a --save-dir that all nodes share.")
    names = weight_names(model)
    whole = {f"model.{tied[0]}": torch.empty(t.shape, dtype=t.dtype, device="cpu") for t, tied in names.items()}
    dcp.load(whole, storage_reader=dcp.FileSystemReader(path / STATE), no_dist=True)
    weights = {name: whole[f"model.{tied[0]}"] for tied in names.values() for name in tied}
    if isinstance(model, peft.PeftModel):
        # Left to decide about the embeddings, peft asks the hub for the base model's config.
        model.save_pretrained(str(path), state_dict=weights, save_embedding_layers=False)
        (path / "README.md").unlink(missing_ok=True)  # A blank model card.
        return
    config, model.config = model.config, copy.deepcopy(model.config)  # Saving edits it.
    try:
        model.save_pretrained(path, state_dict=weights, max_shard_size="5GB")
    finally:
        model.config = config


def save(
    folder: Path,
    step: int,
    model: Any,
    optimizer: Any,
    job: dict[str, Any],
    position: dict[str, Any],
    device: torch.device,
    group: Any,
) -> Path:
    """Write `step-N`, whole or not at all. Every rank calls it."""
    rank, ranks = rank_and_size(group)
    final, partial = folder / f"step-{step}", folder / f"step-{step}.partial"
    failure = f"Cannot save {final}", "Earlier checkpoints are intact. Free some space, or choose another --save-dir."
    state = training_state(model, optimizer)[0] | random_state(rank, device)
    state["position"] = torch.tensor(list(json.dumps(position).encode()), dtype=torch.uint8)  # DCP pickles all else.
    try:
        with together(group, *failure):
            if rank == 0:
                begin(partial, final)
        with together(group, *failure):
            writer = Writer(partial / STATE, per_thread_copy_ahead=0)  # Copying ahead starts CUDA even in a CPU run.
            dcp.save(state, storage_writer=writer, process_group=group, no_dist=group is None)
        with together(group, *failure):
            if rank == 0:
                export(partial, model, ranks)
                commit(partial, final, {"step": step, "job": job, "position": position, "ranks": ranks})
    except BaseException as error:
        if rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        if group is not None and isinstance(error, CheckpointError):
            dist.barrier(group=group)  # The first rank to report an error ends the others.
        raise
    return final


def require_same_shapes(stored: dict[str, Any], state: dict[str, Tensor]) -> None:
    theirs = {key: list(item.size) for key, item in stored.items() if key.startswith("model.")}
    ours = {key: list(tensor.shape) for key, tensor in state.items() if key.startswith("model.")}
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise CheckpointError(
                f"{key.removeprefix('model.')} is {theirs.get(key, 'absent')} there and {ours.get(key, 'absent')} in "
                "this run. Use the model and LoRA flags of the saved run, or drop --resume to start afresh."
            )


def load(saved: Saved, model: Any, optimizer: Any, device: torch.device, group: Any) -> bool:
    """Restore weights and optimizer state in place. Returns whether the random generators were restored too."""
    rank, ranks = rank_and_size(group)
    (state, adam), generators = training_state(model, optimizer), random_state(rank, device)
    with together(group, f"Cannot resume from {saved.path}", "If it is damaged, give --resume an earlier step-N."):
        reader = dcp.FileSystemReader(saved.path / STATE)
        stored = reader.read_metadata().state_dict_metadata
        require_same_shapes(stored, state)
        exact = ranks == saved.ranks and generators.keys() == {key for key in stored if key.startswith(f"rng.{rank}.")}
        dcp.load(state | generators if exact else state, storage_reader=reader, no_dist=True)
        optimizer.state.update(adam)
        if exact:
            torch.set_rng_state(generators[f"rng.{rank}.cpu"])
            if device.type == "cuda":
                torch.cuda.set_rng_state(generators[f"rng.{rank}.cuda"], device)
    return exact
