import pytest
import torch
import transformers
from reference import GPT2, small_config
from transformers.models.llama.modeling_llama import LlamaMLP


@pytest.fixture
def job(llama):
    return f"--model {llama} --load-weights --mbs 2 --check"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_right_kernels_pass(dtype, job, bench):
    result = bench(f"{job} --dtype {dtype} --loss chunked --kernels sample_kernels:right")
    check = result["check"]
    assert (result["exit"], check["passed"], check["layers"]) == (0, True, 2)
    assert 0 < check["gradient_error"] <= check["gradient_bound"]
    assert check["gradient_bound"] == 1e-4 if dtype == "float32" else 1e-3 < check["gradient_bound"] < 0.3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernels", ["wrong_forward", "wrong_backward", "not_finite"])
def test_wrong_kernels_fail_before_any_timing(kernels, dtype, job, bench):
    result = bench(f"{job} --dtype {dtype} --kernels sample_kernels:{kernels}")
    assert (result["exit"], result["status"], result["check"]["passed"]) == (4, "check_failed", False)
    assert (result["steps"], result["stdout"]) == ([], "")


def test_a_wrong_backward_pass_shows_in_the_gradients_alone(bench):
    check = bench("--check --kernels sample_kernels:wrong_backward")["check"]
    assert check["loss_error"] < 1e-6 < 1e-2 < check["gradient_error"]


@pytest.mark.parametrize("flags", ["", "--strategy fsdp2 --loss chunked"])
def test_forward_only_sees_what_cancels_in_the_mean_loss(flags, bench):
    job = f"--check --forward-only --seq-length 128 {flags}"
    assert bench(f"{job} --kernels sample_kernels:right")["exit"] == 0
    result = bench(f"{job} --kernels sample_kernels:wrong_forward")
    assert (result["exit"], result["check"]["gradient_error"]) == (4, None)
    assert result["check"]["loss_error"] < 1e-4 < result["check"]["output_error"]


def test_kernels_that_patch_a_class_on_import_do_not_reach_the_reference(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", LlamaMLP.forward)  # Undoes the patch afterwards.
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "patching.py").write_text(
        "from transformers.models.llama.modeling_llama import LlamaMLP\n"
        "LlamaMLP.forward = lambda self, x: self.down_proj(self.gate_proj(x).tanh() * self.up_proj(x))\n"
        "def apply(model): return ['every MLP']\n"
    )
    assert bench("--check --kernels patching:apply")["exit"] == 4
    assert bench("--check --kernels absent.module:apply")["exit"] == 2


def test_a_wrong_attention_implementation_is_not_compared_with_itself(bench, monkeypatch):
    def sees_the_future(module, query, key, value, mask, **_):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(
            1, 2
        ), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "leaky", sees_the_future)
    assert bench("--check --attn-implementation leaky")["exit"] == 4


def test_a_bound_too_loose_to_tell_much_is_reported(bench, tmp_path):
    small_config("llama", initializer_range=1.0, num_hidden_layers=4).save_pretrained(tmp_path)
    assert "check_loose" in str(bench(f"--model {tmp_path} --check --dtype bfloat16")["warnings"])
    assert "check_loose" not in str(bench("--check --dtype bfloat16")["warnings"])


def test_the_check_leaves_no_trace_even_with_dropout(bench, tmp_path):
    small_config("gpt2", **GPT2 | {"resid_pdrop": 0.1}).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --lora-dropout 0.2 --lr 1e-2 --var-seq-length"
    checked, plain = bench(f"{job} --check"), bench(job)
    assert checked["check"]["passed"]
    for key in ("loss", "grad_norm", "tokens"):
        assert [step[key] for step in checked["steps"]] == [step[key] for step in plain["steps"]]


def test_where_the_reference_does_not_fit_it_has_fewer_layers_and_says_so(bench, monkeypatch):
    monkeypatch.setattr("peftbench.core.check.size.free_bytes", lambda _: 3 * 2**20)
    result = bench("--check --fixed-num-hidden-layers 12")
    assert 1 < result["check"]["layers"] < result["model"]["layers"] == 12
    assert result["warnings"][0]["code"] == "check_fewer_layers"
