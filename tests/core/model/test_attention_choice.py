"""The attention of a model that has no SDPA, and the warning about linear attention."""

import sys

import pytest
import transformers
from harness import codes, first_step
from reference import MIXTURES, QWEN3_5, assert_matches_stock, small_config, write_checkpoint

from peftbench.core.command_line import read_options
from peftbench.core.environment import new_report
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.resolve import resolve_options

GPT_OSS = MIXTURES["gpt_oss"]
MASKS_BY_POSITION = pytest.mark.skipif(transformers.__version__.startswith("5.17"), reason="its gpt-oss cannot pack")


def on_a_gpu(flags):
    return resolve_options(read_options(flags.split()), any_gpu=True)


@pytest.mark.parametrize("rows", ["--mbs 8", pytest.param("--packing --seq-length 151", marks=MASKS_BY_POSITION)])
def test_a_model_with_no_sdpa_trains_with_no_flag(rows, tmp_path, rows_file):
    write_checkpoint(tmp_path, "gpt_oss", **GPT_OSS)
    assert_matches_stock(first_step(f"--model {tmp_path} --load-weights --dataset {rows_file} {rows}"), tmp_path)


def test_the_choice_is_printed_and_recorded(tmp_path, bench):
    small_config("gpt_oss", **GPT_OSS).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --check")
    assert (result["exit"], result["config"]["attn_implementation"]) == (0, "eager")
    assert "--attn-implementation eager" in result["command"]
    assert "has no SDPA, and flex_attention trains only on a GPU" in result["stderr"]
    assert "attention by eager" in result["stdout"]


@pytest.mark.parametrize("flags", ["--attn-implementation sdpa", "--attn SDPA", "--sdpa-backend math"])
def test_sdpa_that_is_asked_for_is_not_replaced(flags, tmp_path, bench):
    small_config("gpt_oss", **GPT_OSS).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} {flags}")
    assert (result["exit"], "with --attn-implementation sdpa" in result["error"]) == (2, True)


@pytest.mark.parametrize(
    ("family", "changes", "flags", "wanted"),
    [
        ("llama", {}, "", "sdpa"),
        ("mamba", {}, "", "sdpa"),  # It has no attention to choose.
        ("gpt_oss", GPT_OSS, "", "flex_attention"),
        ("gpt_oss", GPT_OSS, "--jit-backend inductor", "flex_attention"),
        ("gpt_oss", GPT_OSS, "--jit-backend thunder", "eager"),
        ("gpt_oss", GPT_OSS, "--cuda-graphs", "eager"),
        ("gpt_oss", GPT_OSS | {"attention_dropout": 0.1}, "", "eager"),
        ("gpt_oss", GPT_OSS | {"head_dim": 8}, "", "eager"),
        ("bloom", {}, "", "eager"),
    ],
)
def test_a_gpu_gets_flex_attention_where_that_is_right(family, changes, flags, wanted, tmp_path):
    small_config(family, **changes).save_pretrained(tmp_path)
    assert on_a_gpu(f"--model {tmp_path} {flags}").attn_implementation == wanted


@pytest.mark.parametrize(("device", "installed", "warned"), [("cuda", 0, 1), ("cuda", 1, 0), ("cpu", 0, 0)])
def test_a_gpu_without_flash_linear_attention_gets_a_warning(device, installed, warned, tmp_path, monkeypatch):
    small_config("qwen3_5_text", **QWEN3_5).save_pretrained(tmp_path)
    options = on_a_gpu(f"--model {tmp_path} --device {device}")
    if installed:
        (tmp_path / "fla.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
    else:
        monkeypatch.setitem(sys.modules, "fla", None)
    report = new_report(options)
    draw_blueprint(options, report)
    assert codes(report.result) == ["slow_linear_attention"] * warned
