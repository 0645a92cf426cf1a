import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp2"])
@pytest.mark.parametrize("more", ["", "--gradient-checkpointing --loss chunked"])
@pytest.mark.parametrize("backend", ["eager", "inductor", "thunder", "thunder+jit"])
def test_every_backend_passes_the_check(backend, more, strategy, llama, bench):
    result = bench(
        f"--device cuda --model {llama} --mbs 2 --check --jit-backend {backend} --strategy {strategy} {more}"
    )
    assert result["exit"] == 0, result["error"]
    assert (result["compile"]["fallbacks"], result["compile"]["recompiles_while_timed"]) == ([], 0)
    assert "thunder" not in backend or "sdpa" in result["compile"]["executors"]


def test_the_peak_leaves_out_the_check_and_falls_with_checkpointing(bench):
    def memory(flags):
        return bench(f"--device cuda --mbs 16 --seq-length 1024 --fixed-num-hidden-layers 8 {flags}")["memory"]

    plain, checked, recomputed = memory(""), memory("--check"), memory("--gradient-checkpointing")
    assert checked["peak_allocated_bytes"] == pytest.approx(plain["peak_allocated_bytes"], 0.01)
    assert recomputed["by_component"]["activations_bytes"] < plain["by_component"]["activations_bytes"]
    assert 16 * 1024 * 256 * 4 < plain["by_component"]["activations_bytes"] < plain["peak_reserved_bytes"]  # Logits.


def test_out_of_device_memory_gives_status_3(bench):
    result = bench("--device cuda --kernels sample_kernels:out_of_memory")
    assert (result["exit"], result["status"]) == (3, "oom")
    assert f"of {torch.cuda.get_device_properties().total_memory / 2**30:.2f} GiB" in result["error"]


def test_eager_warms_up_varying_lengths_without_changing_the_batches(bench):
    on_gpu, on_cpu = (bench(f"--device {device} --var-seq-length") for device in ("cuda", "cpu"))
    assert on_gpu["timing"]["length_warmup_seconds"] > 0
    assert [step["tokens"] for step in on_gpu["steps"]] == [step["tokens"] for step in on_cpu["steps"]]
