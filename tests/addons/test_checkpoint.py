import contextlib
import functools
import json
import os
import resource
import shutil
import signal
import socket
from pathlib import Path
from unittest.mock import patch

import forked
import peft
import pytest
import torch
import transformers
from harness import FORMATS, b, built, whole
from reference import GPT2, ROWS, padded, small_config, stock_model

from peftbench.addons import checkpoint
from peftbench.addons.checkpoint import CheckpointError
from peftbench.core.steps import Loop

CPU = torch.device("cpu")
SAMPLE = FORMATS / "checkpoint-1"
JOB, POSITION = {"--lora-rank": 16, "--lora-targets": ["all-linear"]}, {"rows": 8, "file": "é.txt"}
BATCH = padded(ROWS[:2])


def stock(model_type="llama", lora=True, seed=0, config=None, lr=1e-2, **how):
    """A model and its optimizer. `seed` changes the trainable weights only."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(model_type, **config or {}))
    if lora:
        how = {"r": 4, "target_modules": "all-linear", "lora_dropout": 0.2} | how
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **how))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.manual_seed(seed)
    for parameter in trainable:
        torch.nn.init.normal_(parameter, std=0.2)
    return model.train(), torch.optim.AdamW(trainable, lr, fused=True)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        losses.append(model(**{key: ids.to(model.device) for key, ids in BATCH.items()}).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def save(folder, step, model, optimizer, group=None):
    return checkpoint.save(folder, step, model, optimizer, JOB, POSITION, CPU, group)


def load(folder, model, optimizer, group=None):
    return checkpoint.load(checkpoint.newest(folder), model, optimizer, CPU, group)


def logits(model):
    return model.eval()(BATCH["input_ids"]).logits


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusal(function, *arguments):
    with pytest.raises(CheckpointError) as caught:
        function(*arguments)
    return str(caught.value)


@contextlib.contextmanager
def files_limited_to(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("saved"), stock()
    for step in (9, 10):
        train(*run, 1)
        save(folder, step, *run)
    return folder


@pytest.fixture
def folder(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "saved")


# ---- What others open ------------------------------------------------------------------------------------------------

TIED = {"tie_word_embeddings": True}
MIXTRAL = {"num_local_experts": 4}
ADAPTERS = {
    "linear": ("llama", {}, {}),
    "Conv1D": ("gpt2", GPT2, {"fan_in_fan_out": True}),
    "embeddings": ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "experts": ("mixtral", MIXTRAL, {"target_parameters": ["gate_up_proj", "down_proj"], "lora_dropout": 0}),
    "all of a mixture": ("mixtral", MIXTRAL, {"lora_dropout": 0}),
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(("model_type", "config", "how"), ADAPTERS.values(), ids=ADAPTERS)
def test_peft_opens_the_adapter_and_saving_it_needs_no_network(model_type, config, how, tmp_path):
    model, optimizer = stock(model_type, config=config, **how)
    model.peft_config["default"].base_model_name_or_path = "nobody/nothing"
    with (
        patch.object(socket, "getaddrinfo", side_effect=AssertionError) as lookup,
        patch.object(socket.socket, "connect", side_effect=AssertionError) as connect,
    ):
        path = save(tmp_path, 1, model, optimizer)
    assert not lookup.called and not connect.called
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_config(small_config(model_type, **config))
    assert not torch.allclose(logits(base), logits(model))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, path)), logits(model))


@pytest.mark.parametrize(("model_type", "config"), [("qwen2", TIED), ("mixtral", MIXTRAL), ("gpt2", GPT2)])
def test_transformers_opens_a_full_fine_tune(model_type, config, tmp_path):
    model, optimizer = stock(model_type, lora=False, config=config)
    before = dict(vars(model.config))
    path = save(tmp_path, 1, model, optimizer)
    assert vars(model.config) == before
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    assert (opened.lm_head.weight is opened.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert torch.equal(logits(opened), logits(model))


def test_whoever_may_read_the_manifest_may_read_the_adapter(two_steps):
    assert len({path.stat().st_mode for path in two_steps.rglob("*") if path.is_file()}) == 1


def test_the_sample_of_format_1_opens_whole():
    saved = checkpoint.newest(SAMPLE)
    assert (saved.step, saved.ranks, saved.skipped) == (2, 1, ())
    assert (saved.job, saved.position) == ({"--lora-rank": 2}, {"rows": 4})
    model, optimizer = stock(config={"num_hidden_layers": 1}, r=2, target_modules=["k_proj"])
    assert checkpoint.load(saved, model, optimizer, CPU, None)
    assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(7)))
    opened = peft.PeftModel.from_pretrained(stock(lora=False, config={"num_hidden_layers": 1})[0], saved.path)
    assert len(optimizer.state) == 2
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:  # Two steps at lr 0 on these weights, with gradients of 2.
            weights, state = torch.arange(parameter.numel()).view(parameter.shape) / 128, optimizer.state[parameter]
            assert torch.equal(parameter, weights) and torch.equal(opened.get_parameter(name), weights)
            assert state["step"] == 2
            assert torch.allclose(state["exp_avg"], torch.tensor(2 * (1 - 0.9**2)))
            assert torch.allclose(state["exp_avg_sq"], torch.tensor(4 * (1 - 0.999**2)))


# ---- Resuming --------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("lora", "steps"), [(True, 2), (True, 0), (False, 2)])
def test_saving_and_resuming_leave_the_losses_of_an_unbroken_run(lora, steps, device, tmp_path):
    def start(seed):
        model, optimizer = stock(lora=lora, seed=seed, config=TIED | {"attention_dropout": 0.2})
        model.set_attn_implementation("eager")  # Its backward pass is deterministic on a GPU too.
        return model.to(device), optimizer

    unbroken = train(*start(0), steps + 3)
    train(*(run := start(0)), steps)
    checkpoint.save(tmp_path, steps, *run, JOB, POSITION, torch.device(device), None)
    assert train(*run, 3) == unbroken[steps:]
    run = start(1)
    assert checkpoint.load(checkpoint.newest(tmp_path), *run, torch.device(device), None)
    assert train(*run, 3) == unbroken[steps:]


def test_the_new_learning_rate_wins(two_steps):
    model, optimizer = stock(lr=0.5)
    load(two_steps, model, optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_generators_of_another_kind_of_device_are_not_restored(tmp_path):
    with patch.object(torch.cuda, "get_rng_state", return_value=torch.zeros(16, dtype=torch.uint8)):
        checkpoint.save(tmp_path, 1, *stock(), JOB, POSITION, torch.device("cuda"), None)
    run, before = stock(seed=1), torch.get_rng_state()
    assert not load(tmp_path, *run)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"r": 8}, "q_proj.lora_A.default.weight is [4, 64] there and [8, 64] in this run"),
        ({"target_modules": ["q_proj"]}, "there and absent in this run"),
        ({"config": {"num_hidden_layers": 3}}, "layers.2.self_attn.q_proj.lora_A.default.weight is absent there"),
        ({"lora": False}, "embed_tokens.weight is absent there"),
    ],
)
def test_other_names_or_shapes_are_refused(how, message, two_steps):
    assert message in refusal(load, two_steps, *stock(**how))


def test_another_job_is_refused_by_the_labels_that_differ(two_steps):
    saved = checkpoint.newest(two_steps)
    checkpoint.require_same(saved, JOB | {"--lora-targets": ("all-linear",), "--of-a-later-release": 1})
    message = refusal(checkpoint.require_same, saved, {"--lora-rank": 8, "--lora-targets": None})
    assert "with --lora-rank 16, and this run has 8; and with --lora-targets" in message


# ---- The folder ------------------------------------------------------------------------------------------------------


def test_the_newest_step_is_found_by_its_number_or_by_its_own_path(folder):
    assert checkpoint.newest(folder) == checkpoint.Saved(folder / "step-10", 10, JOB, POSITION, 1)
    assert checkpoint.newest(folder / "step-9").step == 9
    assert checkpoint.newest((folder / "step-9").rename(folder / "best")).step == 9


DAMAGE = {
    "has no manifest.json": lambda path: (path / "manifest.json").unlink(),
    "has no .metadata": lambda path: (path / "state/.metadata").unlink(),
    "has 100 bytes": lambda path: os.truncate(path / "state/__0_0.distcp", 100),
    "manifest.json is not": lambda path: os.truncate(path / "manifest.json", 100),
    "not a checkpoint's manifest": lambda path: (path / "manifest.json").write_text("[]"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_step_is_passed_over_and_set_aside_when_saved_again(message, folder):
    DAMAGE[message](folder / "step-10")
    saved, damaged = checkpoint.newest(folder), contents(folder / "step-10")
    assert saved.step == 9 and len(saved.skipped) == 1 and message in saved.skipped[0]
    assert message in refusal(checkpoint.newest, folder / "step-10")
    checkpoint.require_writable(folder, 9)
    save(folder, 10, *stock())
    assert checkpoint.newest(folder).step == 10
    assert contents(folder / "step-10.damaged-1") == damaged


@pytest.mark.parametrize("file", ["state/.metadata", "state/__0_0.distcp"])
def test_a_zeroed_file_is_refused_when_it_is_read(file, folder):
    path = folder / "step-10" / file
    path.write_bytes(bytes(path.stat().st_size))
    assert "an earlier step-N" in refusal(load, folder, *stock())


@pytest.mark.parametrize("name", [".", "absent", "file"])
def test_a_place_without_a_checkpoint_is_refused(name, tmp_path):
    (tmp_path / "file").touch()
    assert "No complete checkpoint" in refusal(checkpoint.newest, tmp_path / name)


def test_a_newer_format_is_refused_and_not_passed_over(folder):
    (folder / "step-10/manifest.json").write_text(json.dumps({"format_version": 2}))
    assert "Upgrade peftbench" in refusal(checkpoint.newest, folder)
    assert "Upgrade peftbench" in refusal(checkpoint.require_writable, folder, 9)


def test_a_complete_step_is_never_overwritten_or_mixed_with_another_runs(folder):
    before = contents(folder)
    for first_step in (0, 9):
        assert f"--resume {folder}" in refusal(checkpoint.require_writable, folder, first_step)
    checkpoint.require_writable(folder, 10)
    assert "exists" in refusal(save, folder, 10, *stock())
    assert contents(folder) == before


def test_the_folder_is_made_and_one_that_takes_no_writes_is_refused(tmp_path):
    checkpoint.require_writable(tmp_path / "a/b", 0)
    assert list((tmp_path / "a/b").iterdir()) == []
    (tmp_path / "file").touch()
    assert "Cannot write" in refusal(checkpoint.require_writable, tmp_path / "file/b", 0)


# ---- Failed saves ----------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("size", [100, 20_000])
def test_a_failed_write_leaves_the_folder_as_it_was(size, folder):
    before, run = contents(folder), stock()
    with files_limited_to(size):
        message = refusal(save, folder, 11, *run)
    assert "File too large" in message and "Free some space" in message
    assert contents(folder) == before


def test_ctrl_c_during_a_save_stays_an_interrupt_and_cleans_up(folder):
    before = contents(folder)
    with patch.object(os, "fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        save(folder, 11, *stock())
    assert contents(folder) == before


def die_saving(folder, owner, name):
    owner = {"torch": torch, "Path": Path}[owner]
    with patch.object(owner, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)):
        save(folder, 11, *stock())


@pytest.mark.parametrize("where", [("torch", "save"), ("Path", "write_text")], ids=["first tensor", "manifest"])
def test_a_kill_during_a_save_harms_no_earlier_step(where, folder, tmp_path):
    before = contents(folder)
    processes, _store = forked.start(1, tmp_path, functools.partial(die_saving, folder, *where))
    assert forked.finish(processes, tmp_path)["exits"] == [-signal.SIGKILL]
    assert (folder / "step-11.partial").exists()
    assert contents(folder).items() >= before.items()
    assert checkpoint.newest(folder).step == 10
    run = stock(seed=1)
    assert load(folder, *run)
    (folder / "step-11.partial/stale").touch()
    save(folder, 11, *run)
    assert sorted(path.name for path in folder.iterdir()) == ["step-10", "step-11", "step-9"]
    assert not (folder / "step-11/stale").exists()


# ---- Several ranks ---------------------------------------------------------------------------------------------------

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
        optimizer = b.new_optimizer(trainer, data.options)

        def losses(*steps):
            found = [Loop(trainer, data, world, optimizer).step(n).loss.item() for n in steps]
            trainer.reshard()
            return world.gather(found)

        torch.manual_seed(world.rank)
        yield trainer.model, optimizer, losses


def snapshot(model, optimizer):
    state = {name: {"weight": p, **optimizer.state[p]} for name, p in model.named_parameters() if p.requires_grad}
    return {(name, key): whole(tensor) for name, tensors in state.items() for key, tensor in tensors.items()}


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)


def saving(folder, flags, world=None):
    with running(flags, world) as (model, optimizer, losses):
        losses(0, 1)
        save(folder, 2, model, optimizer, world and world.hosts)
        return {"state": snapshot(model, optimizer), "losses": losses(2, 3)}


def resuming(folder, flags, world=None):
    with running(flags, world) as (model, optimizer, losses):
        exact = load(folder, model, optimizer, world and world.hosts)
        return {"exact": exact, "state": snapshot(model, optimizer), "losses": losses(2, 3)}


def failing(folder, flags, world):
    with running(flags, world) as (model, optimizer, _):
        run, found = (model, optimizer, world.hosts), {}
        save(folder, 1, *run)
        before = contents(folder)

        def note(case, *call):
            found[case] = world.gather((refusal(*call), contents(folder) == before))

        for case, limits in {"rank 0": (999, None), "rank 1": (None, 999), "both": (999, 999)}.items():
            with files_limited_to(limits[world.rank]):
                note(case, save, folder, 2, *run)
        with patch.object(model, "save_pretrained", side_effect=OSError("File too large")):
            note("adapter", save, folder, 2, *run)
        note("unshared", save, folder.with_name("other node") if world.rank else folder, 2, *run)
        saved = checkpoint.newest(folder)
        unseen = checkpoint.Saved(folder / "absent", 1, {}, {}, 2) if world.rank else saved
        note("load", checkpoint.load, unseen, model, optimizer, CPU, world.hosts)
        return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, tied):
    home, base = tmp_path_factory.mktemp("ranks"), f"--model {tied} --load-weights"
    cases = {"failing": (functools.partial(failing, home / "failing"), "--devices 2")}
    found = {"home": home, "base": base}
    for name, flags in RECIPES.items():
        for function in (saving, resuming):
            cases[function.__name__, name] = functools.partial(function, home / name), f"{base} --devices 2 {flags}"
    for method in ("lora", "full"):
        found["one", method] = saving(home / f"one {method}", flags := f"{base} --method {method}")
        cases["two", method] = functools.partial(resuming, home / f"one {method}"), f"{flags} --devices 2"
    return found | forked.on_ranks(2, home, cases)


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_ranks_resume_with_the_losses_of_an_unbroken_run(recipe, ranks):
    saved, resumed = ranks["saving", recipe], ranks["resuming", recipe]
    assert resumed["exact"] and resumed["losses"] == saved["losses"]
    assert_same(resumed["state"], saved["state"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_two_ranks_save_opens_whole(recipe, ranks, tied):
    path = ranks["home"] / recipe / "step-2"
    opened = stock_model(path) if recipe == "full" else peft.PeftModel.from_pretrained(stock_model(tied), path)
    found = {name: p for name, p in opened.named_parameters() if recipe == "full" or "lora_" in name}
    assert_same(
        found, {name: t.float() for (name, key), t in ranks["saving", recipe]["state"].items() if key == "weight"}
    )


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
