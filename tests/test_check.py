import pytest
from reference import GPT2, small_config

import benchmark_peft as b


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


def test_forward_only_checks_the_loss(job, bench):
    assert bench(f"{job} --forward-only")["exit"] == 0
    assert bench(f"{job} --forward-only --kernels sample_kernels:wrong_forward")["exit"] == 4


def test_the_check_leaves_no_trace_even_with_dropout(bench, tmp_path):
    small_config("gpt2", **GPT2 | {"resid_pdrop": 0.1}).save_pretrained(tmp_path)
    job = f"--model {tmp_path} --lora-dropout 0.2 --lr 1e-2 --var-seq-length"
    checked, plain = bench(f"{job} --check"), bench(job)
    assert checked["check"]["passed"]
    for key in ("loss", "grad_norm", "tokens"):
        assert [step[key] for step in checked["steps"]] == [step[key] for step in plain["steps"]]


def test_where_the_reference_does_not_fit_it_has_fewer_layers_and_says_so(bench, monkeypatch):
    monkeypatch.setattr(b, "free_bytes", lambda _: 3 * 2**20)
    result = bench("--check --fixed-num-hidden-layers 12")
    assert 1 < result["check"]["layers"] < result["model"]["layers"] == 12
    assert result["warnings"][0]["code"] == "check_fewer_layers"
