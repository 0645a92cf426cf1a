import pytest
import torch
from harness import built, first_step
from reference import ROWS, assert_matches_stock, padded, stock_model, write_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from peftbench.core.steps import forward_backward

HEADS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # Its head has a bias.
}


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", HEADS)
def test_chunked_loss_is_the_models_own(family, method, tmp_path, rows_file, monkeypatch):
    monkeypatch.setattr("peftbench.core.loss.CHUNK_TOKENS", 50)
    write_checkpoint(tmp_path, family, **HEADS[family])
    job = f"--model {tmp_path} --load-weights --dataset {rows_file} --mbs 8 --loss chunked --method {method}"
    assert_matches_stock(first_step(f"{job} --attn-implementation eager"), tmp_path)


def test_chunked_loss_includes_the_router_loss(tmp_path, rows_file):
    changes = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4}
    folder = write_checkpoint(tmp_path, "mixtral", **changes)
    found = first_step(f"--model {folder} --dataset {rows_file} --mbs 8 --loss chunked --method full")
    stock = stock_model(folder)
    stock.load_state_dict(found["weights"])
    output = stock(**padded(ROWS))
    output.loss.backward()
    assert output.aux_loss > 1
    assert found["loss"] == pytest.approx(output.loss.item(), 1e-5)
    wanted = {name: parameter.grad for name, parameter in stock.named_parameters()}
    torch.testing.assert_close(found["gradients"], wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-targets q_proj,lm_head", "not a plain linear"),
        ("--kernels sample_kernels:doubles_loss", "is more than"),
    ],
)
def test_chunked_loss_is_refused_where_it_would_differ(flags, words, bench):
    assert bench(flags)["exit"] == 0
    result = bench(f"{flags} --loss chunked")
    assert result["exit"] == 2
    assert words in result["error"]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        self.size = max(self.size, output.numel() if isinstance(output, torch.Tensor) else 0)
        return output


@pytest.mark.parametrize(("loss", "rows"), [("stock", 4096), ("chunked", 1024)])
def test_only_the_stock_loss_holds_all_the_logits(loss, rows, tmp_path):
    write_checkpoint(tmp_path, "llama", vocab_size=2000)
    with built(f"--model {tmp_path} --mbs 32 --seq-length 128 --loss {loss}") as (trainer, data, world):  # noqa: SIM117
        with LargestTensor() as largest:
            forward_backward(trainer, next(data.step(0, world)), True, data.options)
    assert largest.size == rows * 2000
