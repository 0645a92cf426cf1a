"""The checkpoint add-on on one rank."""

import argparse
import errno
import fcntl
import functools
import json
import os
import pickle
import shutil
import signal
import socket
from pathlib import Path
from unittest.mock import patch

import forked
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from harness import FORMATS
from reference import GPT2, ROWS, padded, small_config
from saving_steps import CPU, JOB, POSITION, contents, files_limited_to, load, refusal, save

from peftbench.addons import checkpoint

SAMPLE = FORMATS / "checkpoint-1"
BATCH = padded(ROWS[:2])


def stock(model_type="llama", lora=True, seed=0, config=None, lr=1e-2, **settings):
    """A model and its optimizer. `seed` changes the trainable weights only."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(model_type, **config or {}))
    if lora:
        settings = {"r": 4, "target_modules": "all-linear", "lora_dropout": 0.2} | settings
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.manual_seed(seed)
    for parameter in trainable:
        torch.nn.init.normal_(parameter, std=0.2)
    return model.train(), torch.optim.AdamW(trainable, lr, fused=True)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        loss = model(**{key: ids.to(model.device) for key, ids in BATCH.items()}).loss
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def logits(model):
    return model.eval()(BATCH["input_ids"]).logits


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run = stock()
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
@pytest.mark.parametrize(("model_type", "config", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_peft_opens_the_adapter_and_saving_it_needs_no_network(model_type, config, settings, tmp_path):
    model, optimizer = stock(model_type, config=config, **settings)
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
            weights = torch.arange(parameter.numel()).view(parameter.shape) / 128
            state = optimizer.state[parameter]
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
    run = start(0)
    train(*run, steps)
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
    run = stock(seed=1)
    before = torch.get_rng_state()
    assert not load(tmp_path, *run)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r": 8}, "q_proj.lora_A.default.weight is [4, 64] there and [8, 64] in this run"),
        ({"target_modules": ["q_proj"]}, "there and absent in this run"),
        ({"config": {"num_hidden_layers": 3}}, "layers.2.self_attn.q_proj.lora_A.default.weight is absent there"),
        ({"lora": False}, "embed_tokens.weight is absent there"),
    ],
)
def test_other_names_or_shapes_are_refused(settings, message, two_steps):
    assert message in refusal(load, two_steps, *stock(**settings))


def test_another_job_is_refused_by_the_labels_that_differ(two_steps):
    saved = checkpoint.newest(two_steps)
    checkpoint.require_same(saved, JOB | {"--lora-targets": ("all-linear",), "--of-a-later-release": 1})
    message = refusal(checkpoint.require_same, saved, {"--lora-rank": 8, "--lora-targets": None})
    assert "with --lora-rank 16, and this run has 8; and with --lora-targets" in message


def test_a_flag_that_an_earlier_releases_options_lack_is_recorded_with_its_default():
    released = json.loads((FORMATS / "run-1/step-2/manifest.json").read_text())["position"]
    assert "fp8" not in released["training"]
    flags = released["data"] | released["training"] | {"dataset": None, "seed": 3}
    position = checkpoint.position(argparse.Namespace(**flags), 2, None)
    assert position["training"].items() >= (released["training"] | {"fp8": False}).items()
    assert position["data"].items() >= (released["data"] | {"dataset": None, "seed": 3, "first_document": None}).items()
    assert "tokenizer" not in position["data"]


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
    saved = checkpoint.newest(folder)
    damaged = contents(folder / "step-10")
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


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"step": -3}, "step"),
        ({"step": True}, "step"),
        ({"step": "10"}, "step"),
        ({"step": 10**20}, "step"),
        ({"ranks": 0}, "ranks"),
        ({"job": []}, "job"),
        ({"position": {}}, "position.rows"),
        ({"position": {"rows": -1}}, "position.rows"),
        ({"position": {"rows": 1.5}}, "position.rows"),
        ({"position": {"rows": 8, "data": []}}, "position.data"),
        ({"position": {"rows": 8, "training": None}}, "position.training"),
    ],
)
def test_a_manifest_with_a_wrong_value_is_refused_by_its_name(change, name, folder):
    manifest = folder / "step-10/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert f"has no usable {name}." in refusal(checkpoint.newest, folder / "step-10")
    assert checkpoint.newest(folder).step == 9


def test_a_deeply_nested_manifest_is_refused(folder):
    (folder / "step-10/manifest.json").write_text("[" * 100_000)
    assert "is damaged" in refusal(checkpoint.newest, folder / "step-10")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class TakesAttribute:
    def __reduce__(self):
        return getattr, (dcp.Metadata, "__init__")


@pytest.mark.parametrize("place", ["the metadata", "an attribute", "an entry of bytes", "a tensor"])
def test_no_pickle_in_a_checkpoint_runs_code(place, folder, tmp_path):
    saved = checkpoint.newest(folder)
    metadata = dcp.FileSystemReader(saved.path / "state").read_metadata()
    metadata.storage_meta = None
    if place == "the metadata":
        metadata.planner_data = MakesFolder(tmp_path / "ran")
    elif place == "an attribute":
        metadata.planner_data = TakesAttribute()
    else:
        torch.save(MakesFolder(tmp_path / "ran"), file := saved.path / "state/other")
        entry = metadata.storage_data.pop(next(one for one in metadata.storage_data if one.fqn == "rng.0.cpu"))
        offset = [0] if place == "a tensor" else None
        moved = type(entry)("other", 0, file.stat().st_size)
        metadata.storage_data[dcp.metadata.MetadataIndex("rng.0.cpu", offset)] = moved
    if place == "an entry of bytes":
        key = next(key for key in metadata.state_dict_metadata if key.endswith(".exp_avg"))
        metadata.state_dict_metadata[key] = dcp.BytesStorageMetadata()
        metadata.storage_data[dcp.metadata.MetadataIndex(key)] = moved
    (saved.path / "state/.metadata").write_bytes(pickle.dumps(metadata))
    message = refusal(checkpoint.load, saved, *stock(), CPU, None)
    assert not (tmp_path / "ran").exists()
    assert ("Weights only load failed" if place == "a tensor" else "could run code") in message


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


def test_a_folder_has_one_run_at_a_time_and_keeps_no_lock(tmp_path):
    for _ in range(2):
        with checkpoint.locked(tmp_path / "a", pytest.fail):
            for _ in range(2):  # A refused run must not take the lock away with it.
                assert "Another run is saving" in refusal(checkpoint.locked(tmp_path / "a", pytest.fail).__enter__)
    assert list((tmp_path / "a").iterdir()) == []


def test_a_file_system_without_locks_gets_a_warning(tmp_path):
    warnings = {}
    no_locks = OSError(errno.ENOSYS, "Function not implemented")
    with patch.object(fcntl, "flock", side_effect=no_locks), checkpoint.locked(tmp_path, warnings.__setitem__):
        assert "cannot be locked" in warnings["save_dir_unlocked"]


def test_two_saves_of_one_step_that_no_lock_parts_never_mix(tmp_path):
    """The second begins and writes its tensors in the midst of the first, and is then killed."""
    export = checkpoint.state.export

    def export_after_another_run(*arguments):
        with (
            patch.object(checkpoint.state, "export", side_effect=SystemExit),
            patch.object(shutil, "rmtree"),
            patch.object(Path, "mkdir", functools.partialmethod(Path.mkdir, exist_ok=True)),
            pytest.raises(SystemExit),
        ):
            save(tmp_path, 1, *stock(seed=1))
        export(*arguments)

    first = stock(seed=0)
    with patch.object(checkpoint.state, "export", export_after_another_run):
        save(tmp_path, 1, *first)
    resumed = stock(seed=2)
    load(tmp_path, *resumed)
    assert torch.equal(logits(resumed[0]), logits(first[0]))


# ---- Failed saves ----------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("size", [100, 20_000])
def test_a_failed_write_leaves_the_folder_as_it_was(size, folder):
    before = contents(folder)
    run = stock()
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
