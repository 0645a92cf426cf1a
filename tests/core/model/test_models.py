import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from harness import built, first_step
from reference import GPT2, assert_matches_stock, small_config, write_checkpoint

from peftbench.core.model.structure import base_name
from peftbench.core.parallel.shards import local

FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {"sliding_window": 8},
    "gemma2": {"head_dim": 16, "sliding_window": 8},
    "gpt2": GPT2,
    "mixtral": {"num_local_experts": 4},
    "mamba": {},
}
GEMMA3N = {
    "head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def empty_is_nan():
    """Fresh memory is often zero, which would hide a tensor that nothing fills."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("strategy", ["auto", "fsdp2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_weights_are_as_the_models_own_initialiser_leaves_them(family, strategy, tmp_path, empty_is_nan):
    config = small_config(family, **FAMILIES.get(family, {}))
    config.save_pretrained(tmp_path)
    stocks = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        stocks.append(dict(stock.named_parameters()) | dict(stock.named_buffers()))
    flags = f"--model {tmp_path} --method full --dtype bfloat16 --strategy {strategy} --attn-implementation eager"
    with built(flags) as (trainer, _, _):
        ours = dict(trainer.model.named_parameters()) | dict(trainer.model.named_buffers())
        assert ours.keys() == stocks[0].keys()  # A broken tie would add a name.
        drawn = []
        for name, wanted in stocks[0].items():
            found = local(ours[name])
            assert found.dtype == wanted.dtype, name
            if torch.equal(wanted, stocks[1][name]):
                assert torch.equal(found, wanted), name
            else:
                found, wanted, noise = found.float(), wanted.float(), 6 / wanted.numel() ** 0.5
                assert abs(found.std() / wanted.std() - 1) < noise, name
                assert abs(found.mean() - wanted.mean()) < noise * wanted.std(), name
                drawn.append(tuple(found.flatten()[:16].tolist()))
        assert len(set(drawn)) == len(drawn) > 8


def test_adapters_start_as_peft_starts_them(empty_is_nan):
    with built("--adapter-dtype bfloat16", nonzero_adapters=False) as (trainer, _, _):
        adapters = trainer.trainable()
    assert len(adapters) == 2 * 7 * 2
    for name, weight in adapters.items():
        assert weight.dtype == torch.bfloat16
        bound = 0 if "lora_B" in name else weight.shape[1] ** -0.5
        assert weight.abs().max().item() == pytest.approx(bound, 0.02), name


def test_the_seed_decides_the_run(bench):
    def losses(flags):
        return [step["loss"] for step in bench(f"--lora-dropout 0.3 --lr 1e-2 {flags}")["steps"]]

    assert losses("--seed 1") == losses("--seed 1") != losses("--seed 2")


@pytest.mark.parametrize("family", FAMILIES)
def test_loaded_weights_match_from_pretrained(family, tmp_path, rows_file, empty_is_nan):
    write_checkpoint(tmp_path, family, **FAMILIES[family])
    job = f"--model {tmp_path} --load-weights --dataset {rows_file} --mbs 8"
    job += " --attn-implementation eager" * (family == "gemma2")  # SDPA cannot cap attention scores.
    targets = ["in_proj"] if family == "mamba" else "all-linear"
    for flags in ("", "--strategy fsdp2 --loss chunked", "--strategy fsdp2 --method full"):
        assert_matches_stock(first_step(f"{job} {flags}"), tmp_path, targets=targets)


@pytest.mark.parametrize(
    ("family", "changes", "reached"),
    [
        ("diffllama", {}, "down_proj"),  # Its constructor makes some weights off the meta device.
        ("phimoe", {"num_local_experts": 4, "router_jitter_noise": 0.0}, "q_proj"),  # Its router is its own Linear.
        ("falcon_mamba", {}, "in_proj"),  # It calls dt_proj only where that is quantised.
        ("gemma3n_text", GEMMA3N, "q_proj"),  # In training it reads the weight of correction_coefs.
    ],
)
def test_unusual_layers_are_loaded_and_adapted(family, changes, reached, tmp_path, rows_file):
    write_checkpoint(tmp_path, family, **changes)
    found = first_step(f"--model {tmp_path} --load-weights --dataset {rows_file} --mbs 8")
    paths = {base_name(name).partition(".lora_")[0] for name in found["adapters"]}
    leaves = {path.rpartition(".")[2] for path in paths}
    assert leaves & {reached, "dt_proj", "router", "correction_coefs"} == {reached}
    assert_matches_stock(found, tmp_path, targets=sorted(paths))


@pytest.mark.parametrize("flags", ["", "--strategy fsdp2 --loss chunked", "--strategy ddp --method full"])
def test_the_text_tower_of_a_multimodal_model_trains_alone(flags, tmp_path, rows_file, bench):
    text = small_config("gemma3_text", head_dim=16).to_dict()
    vision = VISION | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "both")
    job = f"--dataset {rows_file} --mbs 8 {flags}"
    if "full" not in flags:
        found = first_step(f"--model {tmp_path}/both --load-weights {job}")
        assert_matches_stock(found, tmp_path / "both", targets=r".*language_model.*_proj")
    config.text_config.save_pretrained(tmp_path / "text")
    both, alone = (bench(f"--model {tmp_path}/{name} {job}") for name in ("both", "text"))
    for key in ("parameters_trainable", "flops_per_token"):
        assert both["model"][key] == alone["model"][key] > 0
    idle = both["model"]["parameters_base"] - alone["model"]["parameters_base"]
    assert sum(both["model"]["idle_parameters"].values()) == idle
    assert "vision_tower" in both["stdout"]


def test_a_layer_that_is_called_keeps_its_adapter_though_an_idle_branch_reads_its_weight(tmp_path, bench):
    small_config("bloom").save_pretrained(tmp_path)
    adapted = bench(f"--model {tmp_path} --attn-implementation eager")["model"]["adapted_layers"]
    assert {name.rpartition(".")[2] for name in adapted} == {
        "query_key_value",
        "dense",
        "dense_h_to_4h",
        "dense_4h_to_h",
    }


def test_the_summary_says_where_lora_reached_and_where_not(tmp_path, bench):
    small_config("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --lora-targets q_proj")
    assert result["model"]["adapted_layers"] == {"self_attn.q_proj": 2}
    missed = result["model"]["unadapted_parameters"]
    assert (missed["mlp.experts.gate_up_proj"], "self_attn.q_proj" in missed) == (2 * 4 * 256 * 64, False)
    assert "not on        mlp.experts.gate_up_proj (" in result["stdout"]


@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_an_expert_that_is_damaged_is_an_error(damage, tmp_path, bench):
    file = write_checkpoint(tmp_path / "model", "mixtral", num_local_experts=4) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    expert = tensors.pop(key := "model.layers.1.block_sparse_moe.experts.2.w2.weight")
    safetensors.torch.save_file(tensors | ({} if damage == "missing" else {key: expert[:-1]}), file)
    result = bench(f"--model {file.parent} --load-weights")
    assert (result["exit"], "layers.1.mlp.experts.down_proj" in result["error"]) == (2, True)


@pytest.fixture
def pickled(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    return folder, {k: v.clone() for k, v in safetensors.torch.load_file(llama / "model.safetensors").items()}


@pytest.mark.parametrize("form", ["single", "legacy", "sharded"])
def test_bin_files_load(form, pickled, llama, rows_file):
    folder, tensors = pickled
    files = {key: f"{n % 2}.bin" if form == "sharded" else "pytorch_model.bin" for n, key in enumerate(tensors)}
    for file in set(files.values()):
        part = {key: tensor for key, tensor in tensors.items() if files[key] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=form != "legacy")
    if form == "sharded":
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_matches_stock(first_step(f"--model {folder} --load-weights --dataset {rows_file} --mbs 8"), llama)


def test_a_bin_file_runs_no_code_and_must_be_whole(pickled, bench):
    (folder, tensors), marker = pickled, pickled[0] / "ran"

    class Touches:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save(tensors | {"extra": Touches()}, file := folder / "pytorch_model.bin")
    result = bench(f"--model {folder} --load-weights")
    assert (result["exit"], marker.exists(), "holds more than tensors" in result["error"]) == (2, False, True)
    torch.save(tensors, file)
    file.write_bytes(file.read_bytes()[:-1000])
    result = bench(f"--model {folder} --load-weights")
    assert (result["exit"], "is damaged" in result["error"]) == (2, True)


def test_a_sharded_checkpoint_loads_and_chosen_targets_train(llama, tmp_path, rows_file):
    transformers.AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    job = f"--model {tmp_path}/config.json --load-weights --dataset {rows_file} --mbs 8 --lora-targets q_proj,up_proj"
    assert_matches_stock(first_step(job), llama, targets=["q_proj", "up_proj"])


@pytest.mark.parametrize("damage", ["missing", "misshapen", "cut off", "absent"])
def test_a_damaged_checkpoint_is_an_error(damage, llama, tmp_path, bench):
    file = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    norm = tensors.pop("model.norm.weight")
    safetensors.torch.save_file(tensors | ({} if damage == "missing" else {"model.norm.weight": norm[:-1]}), file)
    if damage == "cut off":
        file.write_bytes(file.read_bytes()[:-100])
    if damage == "absent":
        file.unlink()
    result = bench(f"--model {file.parent} --load-weights")
    assert result["exit"] == 2
    assert ("model.norm.weight" if damage.startswith("mis") else "Cannot read safetensors") in result["error"]


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 2)])
def test_a_tied_head_that_is_saved_too_must_equal_the_embedding(factor, status, tmp_path, bench):
    file = write_checkpoint(tmp_path / "model", "llama", tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, file)
    result = bench(f"--model {file.parent} --load-weights")
    assert (result["exit"], "tie_word_embeddings" in str(result["error"])) == (status, status == 2)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("bert", {}, "it is an encoder"),
        ("bert", {"is_decoder": True}, None),
        ("bert-generation", {}, "it is an encoder"),
        ("trocr", {}, "does not shift its labels"),
        ("xlm", {"causal": True, "n_heads": 4, "pad_token_id": 2}, "does not shift its labels"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "see those that follow"),
        ("gpt_neox", {"is_decoder": False}, None),
        ("bart", {"is_encoder_decoder": False}, "encoder-decoder family"),
        ("llama", {"num_key_value_heads": 3}, "no multiple"),
    ],
)
def test_only_next_token_models_run(family, changes, words, tmp_path, bench):
    small_config(family, **changes).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --attn-implementation eager")
    assert result["exit"] == (2 if words else 0)
    assert words is None or words in result["error"]


def test_a_layer_override_keeps_the_layer_types_in_step(tmp_path, bench):
    small_config("gemma2", head_dim=16).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --attn-implementation eager"
    counts = [bench(f"{job} --fixed-num-hidden-layers {n}")["model"]["parameters_base"] for n in (1, 5)]
    stock = [small_config("gemma2", head_dim=16, num_hidden_layers=n) for n in (1, 5)]
    assert counts == [transformers.AutoModelForCausalLM.from_config(config).num_parameters() for config in stock]


def test_a_length_beyond_learned_positions_is_refused_and_rotary_runs_with_a_warning(tmp_path, bench):
    small_config("gpt2", **GPT2).save_pretrained(tmp_path / "learned")
    small_config("llama", max_position_embeddings=64).save_pretrained(tmp_path / "rotary")
    assert bench(f"--model {tmp_path}/learned --seq-length 64")["exit"] == 0
    learned, rotary = (bench(f"--model {tmp_path}/{name} --seq-length 65") for name in ("learned", "rotary"))
    assert (learned["exit"], rotary["exit"]) == (2, 0)
    assert "table of 64 positions" in learned["error"]
    assert rotary["warnings"][0]["code"] == "beyond_trained_length"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-targets q_proj,qproj", "qproj matches nothing"),
        ("--lora-targets mlp", "peft cannot adapt this model: it has no adapter for a LlamaMLP."),
        ("--attn-implementation flex_attention", "no backward pass on a CPU"),
        ("--kernels sample_kernels.py:right", "Drop the .py"),
        ("--kernels sample_kernels:torch", "is a module"),
        ("--load-weights", "has no weights"),
        ("--model ./absent", "No config.json"),
        ("--attn-implementation quick", "Cannot build tiny"),
        ("--kernels absent:apply", "Cannot load --kernels"),
        ("--kernels sample_kernels:unfreezes_norm", "trainable, but is not an adapter"),
        ("--kernels sample_kernels:cuts_gradient", "got no gradient"),
        ("--kernels sample_kernels:changes_nothing", "stock under another name"),
        ("--kernels sample_kernels:adds_empty_tensor", "Nothing gives"),
    ],
)
def test_a_model_that_cannot_be_measured_is_refused(flags, words, bench):
    result = bench(flags)
    assert (result["exit"], result["status"], result["steps"], result["stdout"]) == (2, "error", [], "")
    assert words in result["error"]
    assert "Traceback" not in result["stderr"]


def test_kernels_get_a_step_after_loading(llama, bench):
    result = bench(f"--model {llama} --load-weights --kernels sample_kernels:zeroes_head")
    assert result["steps"][0]["loss"] == pytest.approx(torch.tensor(256.0).log().item())
    assert result["model"]["kernel_changes"] == ["head"]


REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(tmp_path, bench, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker, folder = tmp_path / "ran", tmp_path / "model"
    folder.mkdir()
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = small_config("llama").to_dict() | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    refused = bench(f"--model {folder}")
    assert (refused["exit"], marker.exists()) == (2, False)
    assert "--trust-remote-code" in refused["error"]
    trusted = bench(f"--model {folder} --trust-remote-code")
    assert (trusted["exit"], marker.exists(), trusted["model"]["architecture"]) == (0, True, "OwnModel")
