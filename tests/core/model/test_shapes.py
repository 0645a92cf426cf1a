"""The built-in shapes, and configs whose layers differ."""

import pytest
import transformers
from harness import first_step, options_for
from reference import GEMMA4, assert_matches_stock, small_config, write_checkpoint

import benchmark_peft
from peftbench.core.environment import new_report
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.model.structure import attention_windows

PUBLISHED_PARAMETERS = {
    "Qwen/Qwen3-8B": 8_190_735_360,
    "Qwen/Qwen3-30B-A3B": 30_532_122_624,
    "Qwen/Qwen3.5-9B": 8_953_803_264,
    "Qwen/Qwen3.5-27B": 26_895_998_464,
    "Qwen/Qwen3.5-35B-A3B": 34_660_610_688,
    "openai/gpt-oss-20b": 20_914_757_184,
    "google/gemma-3-4b-it": 3_880_263_168,
    "google/gemma-4-26B-A4B": 25_233_141_760,
    "google/gemma-4-31B-it": 30_697_345_280,
    "meta-llama/Llama-3.3-70B-Instruct": 70_553_706_496,
}


def blueprint(flags):
    options = options_for(flags)
    return draw_blueprint(options, new_report(options))


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_a_built_in_shape_has_its_parameters_and_known_flops(name):
    section = blueprint(f"--model {name} --attn-implementation eager").section
    assert (section["config_source"], section["parameters_base"]) == ("built-in", PUBLISHED_PARAMETERS[name])
    assert section["flops_per_token"] is not None


def test_a_program_can_read_and_extend_the_released_shapes(monkeypatch):
    monkeypatch.setitem(benchmark_peft.SHAPES, "mine", ("llama", 48, 96, 3, 4, 2, 256, 512, False))
    for name, values in benchmark_peft.SHAPES.items():
        wanted = transformers.AutoConfig.for_model(**dict(zip(benchmark_peft.SHAPE_KEYS, values, strict=False)))
        wanted.use_cache = False
        assert benchmark_peft.load_config(options_for(f"--model {name}"))[0] == wanted


def test_layers_with_their_own_head_size_train_as_in_stock_code(tmp_path, rows_file):
    write_checkpoint(tmp_path, "gemma4_text", **GEMMA4)
    assert_matches_stock(first_step(f"--model {tmp_path} --load-weights --dataset {rows_file} --mbs 8"), tmp_path)


@pytest.mark.parametrize("layers", [1, 2, 5, 6])
def test_a_layer_override_keeps_the_head_sizes_in_step(layers, tmp_path):
    """An odd depth would end with a sliding layer, which Gemma 4 turns into a full one."""

    def config_of(depth):
        kinds = (GEMMA4["layer_types"] * depth)[:depth]
        return small_config("gemma4_text", **GEMMA4 | {"num_hidden_layers": depth, "layer_types": kinds})

    config_of(4).save_pretrained(tmp_path)
    found = blueprint(f"--model {tmp_path} --fixed-num-hidden-layers {layers} --method full").model
    stock = transformers.AutoModelForCausalLM.from_config(config_of(layers))
    assert found.config.layer_types == stock.config.layer_types
    assert [weight.shape for weight in found.parameters()] == [weight.shape for weight in stock.parameters()]


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", {}, [None, None]),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, [None, None]),
        ("mistral", {}, [8, 8]),
        ("gemma4_text", GEMMA4, [8, None]),
    ],
)
def test_a_window_counts_only_where_the_model_applies_it(family, changes, windows, tmp_path):
    small_config(family, **changes | {"sliding_window": 8}).save_pretrained(tmp_path)
    assert attention_windows(blueprint(f"--model {tmp_path}").model) == windows


def test_a_window_that_the_model_ignores_changes_no_figure_and_lets_it_pack(tmp_path, bench):
    small_config("llama", sliding_window=16).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --seq-length 512 --packing")
    assert (result["exit"], result["model"]["flops_per_token"]) == (0, 950_272)
