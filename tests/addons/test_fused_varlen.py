"""The kernels of attention inside documents and windows, held to plain masked attention in float32."""

import copy
import itertools
import math
from unittest.mock import patch

import pytest
import torch
from harness import built
from peft_models import DEVICE, batch, errors, lora_model, outcome
from reference import write_checkpoint
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")
from peftbench.addons import dry_run, fused, keep_attention
from peftbench.addons.fused import varlen, varlen_backward, varlen_forward, varlen_tiles
from peftbench.core.compat.transformers import set_attention_function
from peftbench.core.model import packed_attention

ON_A_GPU = DEVICE == "cuda"
DTYPE = torch.bfloat16 if ON_A_GPU else torch.float32
TOLERANCE = 1e-2 if ON_A_GPU else 1e-5
pytestmark = pytest.mark.skipif(ON_A_GPU and not varlen.is_hopper(torch.device(DEVICE)), reason="needs Hopper")


def starts_of(lengths, empty=3):
    return torch.tensor([0, *itertools.accumulate([*lengths, *[0] * empty])], dtype=torch.int32, device=DEVICE)


def random_heads(rows, length, heads, groups, size, dtype=DTYPE, offset=0):
    """Query, key and value as slices of one projection's output, and a gradient for attention's."""
    torch.manual_seed(0)
    joined = torch.randn(rows, length, offset + (heads + 2 * groups) * size, device=DEVICE).to(dtype).requires_grad_()
    parts = joined[..., offset:].unflatten(2, (-1, size)).transpose(1, 2).split([heads, groups, groups], 1)
    return parts, torch.randn(rows, length, heads, size, device=DEVICE).to(dtype)


def masked_attention(query, key, value, lengths, scale, window=None, sinks=None):
    rows, heads, length, _ = query.shape
    key, value = (tensor.float().repeat_interleave(heads // tensor.shape[1], 1) for tensor in (key, value))
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).view(rows, 1, length, 1)
    distance = torch.arange(length)[:, None] - torch.arange(length)
    hidden = (documents != documents.mT) | (distance < 0) | (distance >= (window or length))
    scores = (scale * query.float() @ key.mT).masked_fill(hidden.to(DEVICE), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(rows, heads, length, 1)], 3)
    return (scores.softmax(3)[..., :length] @ value).transpose(1, 2)


def with_gradients(out, heads, d_out):
    found = [out, *torch.autograd.grad(out, heads, d_out.to(out.dtype))]
    return dict(zip(["out", "query", "key", "value"], map(torch.Tensor.float, found), strict=True))


def assert_like_masked(found, heads, d_out, *settings):
    """Also token by token, where one wrong pair at a tile's edge is not lost among the rest."""
    wanted = with_gradients(masked_attention(*heads, *settings), heads, d_out)
    assert max(errors(found, wanted).values()) < TOLERANCE
    for name, value in wanted.items():
        torch.testing.assert_close(found[name], value, rtol=10 * TOLERANCE, atol=10 * TOLERANCE)


def check(rows, lengths, shape, window, has_sinks, **more):
    heads, d_out = random_heads(rows, sum(lengths) // rows, *shape, **more)
    sinks = torch.linspace(-2, 4, shape[0], device=DEVICE).to(d_out.dtype) if has_sinks else None
    scale = 0.9 * shape[2] ** -0.5
    assert varlen.suits(*heads)
    out = varlen.attention(*heads, starts_of(lengths) if len(lengths) > rows else None, scale, window, sinks)
    assert_like_masked(with_gradients(out, heads, d_out), heads, d_out, lengths, scale, window, sinks)


@pytest.mark.parametrize(
    ("rows", "lengths", "shape", "window", "has_sinks"),
    [
        pytest.param(1, [1, 1, 61, 1, 65, 262, 1], (2, 1, 128), None, False, id="ends on and off the tiles' edges"),
        pytest.param(2, [30, 120, 149, 1], (4, 2, 64), 37, True, id="rows with a short window and sinks"),
        pytest.param(1, [384], (1, 1, 96), 191, False, id="a window of several tiles on padded heads"),
        pytest.param(3, [50, 50, 50], (1, 1, 256), None, False, id="rows as documents"),
        pytest.param(1, [2, 3], (3, 1, 64), 2, False, id="less than a tile"),
    ],
)
def test_a_query_sees_exactly_its_document_and_window(rows, lengths, shape, window, has_sinks):
    check(rows, lengths, shape, window, has_sinks)


@pytest.mark.parametrize("enough", [1, 512])
def test_a_program_sums_over_all_or_some_of_the_heads_that_share_its_keys(enough, monkeypatch):
    monkeypatch.setattr(varlen_backward, "ENOUGH_KEYS", enough)
    check(1, [100, 20], (8, 2, 64), None, False)


def test_heads_at_odd_addresses_are_copied_and_slices_are_not():
    check(1, [9, 20], (2, 1, 64), None, False, offset=1)
    by_token = random_heads(1, 5, 2, 1, 64)[0][2][0].transpose(0, 1)
    assert varlen_tiles.aligned(by_token) is by_token


def test_the_longest_work_is_scheduled_first():
    schedule = varlen_tiles.schedule_of(starts_of([100, 400, 30]), 530, None)
    assert schedule.query_order.tolist() == [3, 2, 1, 4, 0]
    assert schedule.key_order.tolist() == [0, 1, 2, 3, 4]


def test_a_checkpoint_can_keep_the_output():
    heads, d_out = random_heads(1, 40, 2, 1, 64)
    with patch.object(varlen_forward, "tiles_of", wraps=varlen_forward.tiles_of) as described:
        out = checkpoint(
            varlen.attention, *heads, starts_of([15, 25]), 0.1, None,
            use_reentrant=False, context_fn=keep_attention.contexts,
        )  # fmt: skip
        in_one_pass = described.call_count
        found = with_gradients(out, heads, d_out)
    assert described.call_count == in_one_pass > 0
    assert_like_masked(found, heads, d_out, [15, 25], 0.1)


def test_torchs_kernels_stay_for_other_heads_for_a_chosen_backend_and_in_a_dry_run():
    heads, _ = random_heads(1, 8, 2, 1, 64)
    assert varlen.suits(*heads)
    assert not varlen.suits(*random_heads(1, 8, 2, 1, 32)[0])
    assert not varlen.suits(heads[0][:, :, -1:], *heads[1:])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert not varlen.suits(*heads)
    with dry_run(flash_attention=True):
        assert not varlen.suits(*heads)


def test_it_keeps_what_the_operator_that_plan_traces_keeps():
    def kept_bytes(**settings):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), id):
            packed_attention.varlen_attention(None, *random_heads(1, 128, 4, 2, 64)[0], **settings)
        return sum(sizes)

    assert kept_bytes(varlen_kernel=varlen.attention) == pytest.approx(kept_bytes(), rel=0.02)


WINDOWED = {"head_dim": 64, "sliding_window": 4, "num_hidden_layers": 1, "initializer_range": 0.1}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "layer_types": ["sliding_attention"]}


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("family", "changes"), [("mistral", WINDOWED), ("gpt_oss", WINDOWED | EXPERTS)])
def test_fused_blocks_take_the_kernels(family, changes, is_packed):
    model = lora_model(family, {"target_modules": ["q_proj", "k_proj", "v_proj"]}, **changes).to(DTYPE)
    inputs = batch(4, 9)
    inputs["labels"][:, 0] = -100
    wanted = outcome(copy.deepcopy(model).float(), inputs)
    if is_packed:
        inputs["position_ids"] = torch.arange(9, device=DEVICE).repeat(4, 1)
        inputs = {name: plane.view(2, 18) for name, plane in inputs.items()}
        inputs |= {"cu_seq_lens_q": starts_of([9] * 4), "use_cache": False}
        set_attention_function(model.get_base_model(), packed_attention.VARLEN, packed_attention.varlen_attention)
    fused.apply(model)
    with patch.object(varlen, "attention", wraps=varlen.attention) as kernels:
        assert max(errors(outcome(model, inputs), wanted).values()) < (0.06 if ON_A_GPU else 2e-4)
    assert kernels.call_count == 1


def test_a_packed_run_takes_the_kernels_and_has_stocks_gradients(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", head_dim=64, num_hidden_layers=1, initializer_range=0.1)
    job = f"--model {folder} --device {DEVICE} --packing --seq-length 48 --mbs 2 --gradient-checkpointing"

    def gradients(flags):
        with built(f"{job} {flags}") as (trainer, data, world):
            rows = next(data.step(0, world))
            trainer.root(rows.input_ids, rows.labels, rows.mask, **rows.packing).backward()
            return {name: weight.grad.float() for name, weight in trainer.trainable().items()}

    wanted = gradients("--kernels stock")
    with patch.object(varlen, "attention", wraps=varlen.attention) as kernels:
        found = gradients("--kernels fused --keep-attention")
    assert kernels.called
    assert max(errors(found, wanted).values()) < (0.06 if ON_A_GPU else 2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "window", "has_sinks", "dtype"),
    [
        ((32, 8, 128), None, False, torch.bfloat16),
        ((7, 1, 128), 700, False, torch.float16),
        ((4, 4, 96), None, False, torch.bfloat16),
        ((16, 2, 64), 128, True, torch.bfloat16),
        ((4, 2, 256), 1024, False, torch.bfloat16),
    ],
)
def test_long_rows_in_half_precision(shape, window, has_sinks, dtype):
    check(2, [730, 1, 112, 1158, 2001], shape, window, has_sinks, dtype=dtype)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_documents_of_each_replay():
    heads, d_out = random_heads(1, 1000, 4, 2, 128)
    heads = [tensor.detach().requires_grad_() for tensor in heads]
    starts = starts_of([1000], empty=3)

    def both_passes():
        return with_gradients(varlen.attention(*heads, starts, 0.1, None), heads, d_out)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_passes()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        found = both_passes()
    for lengths in ([300, 1, 570, 129], [999, 1]):
        starts.copy_(starts_of(lengths, empty=4 - len(lengths)))
        graph.replay()
        assert_like_masked(found, heads, d_out, lengths, 0.1)
