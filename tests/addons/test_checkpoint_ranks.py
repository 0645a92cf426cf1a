"""Checkpoints that several ranks save or resume."""

import contextlib
import functools
from unittest.mock import patch

import forked
import peft
import pytest
import torch
from harness import built, whole
from reference import stock_model
from saving_steps import CPU, contents, files_limited_to, load, refusal, save

from peftbench.addons import checkpoint
from peftbench.core.steps import Loop, new_optimizer

# Rank 1 leaves a shard empty, and the tied model's sizes leave uneven ones.
RECIPES = {
    "ddp": "--strategy ddp --lora-dropout 0.2",
    "fsdp2": "--strategy fsdp2 --lora-dropout 0.2",
    "empty shards": "--strategy fsdp2 --lora-rank 1 --cpu-offload",
    "kept base": "--strategy fsdp2 --no-reshard-after-forward --dtype bfloat16",
    "full": "--strategy fsdp2 --method full",
}


@contextlib.contextmanager
def running(flags, world=None):
    with built(f"{flags} --lr 1e-2", world) as (trainer, data, world):
        optimizer = new_optimizer(trainer, data.options)

        def losses(*steps):
            own_losses = [Loop(trainer, data, world, optimizer).step(n).loss.item() for n in steps]
            trainer.reshard()
            return world.gather(own_losses)

        torch.manual_seed(world.rank)
        yield trainer.model, optimizer, losses


def snapshot(model, optimizer):
    state = {name: {"weight": p, **optimizer.state[p]} for name, p in model.named_parameters() if p.requires_grad}
    return {(name, key): whole(tensor) for name, tensors in state.items() for key, tensor in tensors.items()}


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)


def group_of(world):
    return None if world is None else world.hosts


def saving(folder, flags, world=None):
    with running(flags, world) as (model, optimizer, losses):
        losses(0, 1)
        save(folder, 2, model, optimizer, group_of(world))
        return {"state": snapshot(model, optimizer), "losses": losses(2, 3)}


def resuming(folder, flags, world=None):
    with running(flags, world) as (model, optimizer, losses):
        exact = load(folder, model, optimizer, group_of(world))
        return {"exact": exact, "state": snapshot(model, optimizer), "losses": losses(2, 3)}


def failing(folder, flags, world):
    with running(flags, world) as (model, optimizer, _):
        run = (model, optimizer, world.hosts)
        outcomes = {}
        save(folder, 1, *run)
        before = contents(folder)

        def note(case, *call):
            outcomes[case] = world.gather((refusal(*call), contents(folder) == before))

        for case, limits in {"rank 0": (999, None), "rank 1": (None, 999), "both": (999, 999)}.items():
            with files_limited_to(limits[world.rank]):
                note(case, save, folder, 2, *run)
        with patch.object(model, "save_pretrained", side_effect=OSError("File too large")):
            note("adapter", save, folder, 2, *run)
        note("unshared", save, folder.with_name("other node") if world.rank else folder, 2, *run)
        saved = checkpoint.newest(folder)
        unseen = checkpoint.Saved(folder / "absent", 1, {}, {}, 2) if world.rank else saved
        note("load", checkpoint.load, unseen, model, optimizer, CPU, world.hosts)
        return outcomes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, tied):
    home = tmp_path_factory.mktemp("ranks")
    base = f"--model {tied} --load-weights"
    cases = {"failing": (functools.partial(failing, home / "failing"), "--devices 2")}
    outcomes = {"home": home, "base": base}
    for name, flags in RECIPES.items():
        for function in (saving, resuming):
            cases[function.__name__, name] = functools.partial(function, home / name), f"{base} --devices 2 {flags}"
    for method in ("lora", "full"):
        flags = f"{base} --method {method}"
        outcomes["one", method] = saving(home / f"one {method}", flags)
        cases["two", method] = functools.partial(resuming, home / f"one {method}"), f"{flags} --devices 2"
    return outcomes | forked.on_ranks(2, home, cases)


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_ranks_resume_with_the_losses_of_an_unbroken_run(recipe, ranks):
    saved = ranks["saving", recipe]
    resumed = ranks["resuming", recipe]
    assert resumed["exact"] and resumed["losses"] == saved["losses"]
    assert_same(resumed["state"], saved["state"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_two_ranks_save_opens_whole(recipe, ranks, tied):
    path = ranks["home"] / recipe / "step-2"
    opened = stock_model(path) if recipe == "full" else peft.PeftModel.from_pretrained(stock_model(tied), path)
    weights = {name: p for name, p in opened.named_parameters() if recipe == "full" or "lora_" in name}
    state = ranks["saving", recipe]["state"]
    assert_same(weights, {name: tensor.float() for (name, key), tensor in state.items() if key == "weight"})


@pytest.mark.parametrize(
    ("recipe", "flags"), [("ddp", ""), ("empty shards", "--lora-rank 1"), ("full", "--method full")]
)
def test_one_rank_resumes_what_two_saved(recipe, flags, ranks):
    resumed = resuming(ranks["home"] / recipe, f"{ranks['base']} {flags}")
    assert not resumed["exact"]
    assert_same(resumed["state"], ranks["saving", recipe]["state"])


@pytest.mark.parametrize("method", ["lora", "full"])
def test_two_ranks_resume_what_one_saved(method, ranks):
    assert not ranks["two", method]["exact"]
    assert_same(ranks["two", method]["state"], ranks["one", method]["state"])


@pytest.mark.parametrize("case", ["rank 0", "rank 1", "both", "adapter", "unshared", "load"])
def test_a_failure_on_any_rank_is_raised_on_all_and_leaves_the_folder_as_it_was(case, ranks):
    (message, intact), other = ranks["failing"][case]
    assert intact and other == (message, intact)
    assert {"unshared": "all nodes share", "load": "No such file"}.get(case, "File too large") in message


def test_a_mesh_of_replicas_and_shards_saves_and_resumes(tied, tmp_path):
    flags = f"--model {tied} --load-weights --devices 4 --lora-rank 1 --lora-dropout 0.2"
    cases = {
        "saved": (functools.partial(saving, tmp_path), f"{flags} --shard-size 2"),
        "resumed": (functools.partial(resuming, tmp_path), f"{flags} --shard-size 2"),
        "resharded": (functools.partial(resuming, tmp_path), flags),
    }
    found = forked.on_ranks(4, tmp_path, cases)
    assert found["resumed"]["losses"] == found["saved"]["losses"]
    assert_same(found["resharded"]["state"], found["saved"]["state"])
