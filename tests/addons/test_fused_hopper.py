"""The matmuls for Hopper. Without that GPU they are built, and plain torch stands in for them in a model."""

import copy
import functools
import re
from collections import Counter

import pytest
import torch
from harness import built
from peft_models import DEVICE, batch, errors, lora_model, outcome
from torch.utils.checkpoint import checkpoint

pytest.importorskip("triton")
from dropout_masks import RATE, mask_of, with_the_same_masks

from peftbench.addons import fused
from peftbench.addons.fused import hopper, mlp_tiles
from peftbench.addons.fused.activation import GEGLU, SWIGLU
from peftbench.addons.fused.hopper.build import FOLDER, build
from peftbench.addons.fused.low_rank import Sums
from peftbench.addons.fused.masks import Dropout
from peftbench.addons.trace_summary.timeline import KERNELS, kind_of

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
BFLOAT16_ERROR = 2**-7  # Of a result that has been rounded two or three times.
ACTIVATIONS = {SWIGLU: torch.nn.functional.silu, GEGLU: functools.partial(torch.nn.functional.gelu, approximate="tanh")}
RANK_8 = {"r": 8}
EVERY_KERNEL = {"gate_and_up", "gate_and_up_backward", "sum_of_products"}
RECIPES = [
    ("llama", RANK_8, EVERY_KERNEL),
    ("qwen2", {"r": 24, "lora_alpha": 10}, EVERY_KERNEL),
    ("phi3", RANK_8, EVERY_KERNEL),
    ("gemma2", RANK_8, EVERY_KERNEL),
    ("llama", RANK_8 | {"target_modules": ["q_proj", "v_proj"]}, EVERY_KERNEL),
    ("llama", RANK_8 | {"target_modules": ["up_proj", "down_proj"]}, {"sum_of_products"}),
    ("llama", RANK_8 | {"alpha_pattern": {"up_proj": 3}}, {"sum_of_products"}),
    ("llama", {"r": 72}, EVERY_KERNEL),
    ("phi3", {"r": 40}, EVERY_KERNEL),
    ("phi3", {"r": 136}, EVERY_KERNEL),
    ("llama", {"r": 5}, set()),
]
DROPOUT_RECIPES = [
    ("llama", RANK_8, EVERY_KERNEL),
    ("phi3", {"r": 24}, EVERY_KERNEL),
    ("qwen2", {"r": 64}, EVERY_KERNEL),
    ("llama", RANK_8 | {"target_modules": ["q_proj", "v_proj"]}, EVERY_KERNEL),
    ("llama", {"r": 72}, {"sum_of_products"}),
]


def dropped(matrix, dropout):
    return matrix if dropout is None else matrix * mask_of(dropout, *matrix.shape)


def plain_gate_and_up(x, weights, outs, adapters, activation):
    rank = adapters.rank
    gate, up = (x @ weight.T for weight in weights)
    if rank:
        gate = gate + adapters.scale * adapters.low[:, :rank] @ adapters.gate_b.T
        up = up + adapters.scale * adapters.low[:, -rank:] @ adapters.up_b.T
    outs[0].copy_(gate)
    outs[1].copy_(up)
    hidden = ACTIVATIONS[activation](gate) * up
    has_thin_product = 0 < rank <= hopper.MAX_RANK
    return hidden, dropped(hidden, adapters.down_dropout) @ adapters.down_a.T if has_thin_product else None


def plain_backward(d_out, down_weight, outs, d_outs, adapters, d_down_low, sums, activation):
    rank = adapters.rank
    d_hidden = d_out @ down_weight + (dropped(d_down_low @ adapters.down_a, adapters.down_dropout) if rank else 0)
    with torch.enable_grad():
        gate, up = (out.detach().requires_grad_() for out in outs)
        hidden = ACTIVATIONS[activation](gate) * up
        d_gate, d_up = torch.autograd.grad(hidden, (gate, up), d_hidden)
    d_outs[0].copy_(d_gate)
    d_outs[1].copy_(d_up)
    if sums is None:
        return hidden.detach()
    if rank:
        sums.gate_low.add_(d_gate @ adapters.gate_b, alpha=adapters.scale)
        sums.up_low.add_(d_up @ adapters.up_b, alpha=adapters.scale)
        sums.gate_b.add_(d_gate.T @ adapters.low[:, :rank], alpha=adapters.scale)
        sums.up_b.add_(d_up.T @ adapters.low[:, -rank:], alpha=adapters.scale)
        sums.down_a.add_(d_down_low.T @ dropped(hidden.detach(), adapters.down_dropout))
    return None


def plain_sum(frozen, term, transposed, bias=None, skip=None):
    products = [left @ (right if transposed else right.T) for left, right in filter(None, [*frozen, term])]
    return sum(part for part in (*products, bias, skip) if part is not None)


PLAIN = {"gate_and_up": plain_gate_and_up, "gate_and_up_backward": plain_backward, "sum_of_products": plain_sum}


def count_calls(functions, monkeypatch):
    calls = Counter()

    def counted(name, *arguments):
        calls[name] += 1
        return functions[name](*arguments)

    for name in functions:
        monkeypatch.setattr(hopper, name, functools.partial(counted, name))
    monkeypatch.setattr(hopper, "FEWEST_TOKENS", 1)
    return calls


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(hopper, "has_kernels_for", lambda _: True)
    return count_calls(PLAIN, monkeypatch)


@pytest.mark.parametrize(("family", "lora", "kernels"), RECIPES)
def test_a_block_hands_the_kernels_what_gives_pefts_gradients(family, lora, kernels, stand_ins):
    model = lora_model(family, lora, num_hidden_layers=1, hidden_size=64)
    model.enable_input_require_grads()
    wanted = outcome(copy.deepcopy(model), batch())
    fused.apply(model)
    assert max(errors(outcome(model, batch()), wanted).values()) < 1e-4
    assert set(stand_ins) == kernels


@pytest.mark.parametrize(("family", "lora", "kernels"), DROPOUT_RECIPES)
def test_a_block_hands_the_kernels_its_dropout_masks(family, lora, kernels, stand_ins):
    model = lora_model(family, lora | {"lora_dropout": RATE}, hidden_size=64)
    model.enable_input_require_grads()
    found, stock = with_the_same_masks(model, batch())
    assert max(errors(found, outcome(stock, batch())).values()) < 1e-4
    assert set(stand_ins) == kernels


def test_with_dropout_layers_that_share_an_input_still_sum_its_gradient_in_one_matmul(stand_ins):
    model = lora_model(lora=RANK_8 | {"lora_dropout": RATE}, num_hidden_layers=1, hidden_size=64)
    model.enable_input_require_grads()
    fused.apply(model)
    loss = model(**batch()).loss
    stand_ins.clear()
    loss.backward()
    assert stand_ins["sum_of_products"] == 2  # Of q, k and v, and of gate and up.


def test_tiles_under_a_checkpoint_take_the_kernels_too(stand_ins, monkeypatch):
    model = lora_model(lora=RANK_8, num_hidden_layers=1, hidden_size=64)
    inputs = batch(1, 23) | {"use_cache": False}
    wanted = outcome(copy.deepcopy(model), inputs)
    fused.apply(model)
    [block] = model.get_base_model().model.layers
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    monkeypatch.setattr(mlp_tiles, "TILE_TOKENS", 16)
    assert max(errors(outcome(model, inputs), wanted).values()) < 1e-4
    assert (stand_ins["gate_and_up"], stand_ins["gate_and_up_backward"]) == (4, 2)


def test_a_flag_leaves_a_runs_matmuls_to_cublas_and_the_next_runs_alone(stand_ins):
    def kernels_called(flags):
        stand_ins.clear()
        with built(f"--device {DEVICE} --kernels fused --fixed-num-hidden-layers 1 {flags}") as (trainer, data, world):
            rows = next(data.step(0, world))
            trainer.root(rows.input_ids, rows.labels, rows.mask).backward()
        return set(stand_ins)

    assert kernels_called("--no-hopper-matmuls") == set()
    assert kernels_called("") == EVERY_KERNEL


@pytest.mark.parametrize("source", sorted(FOLDER.glob("*.cu")), ids=lambda source: source.stem)
def test_a_profile_counts_each_kernel_as_a_matmul(source):
    [name] = re.findall(r"^KERNEL (\w+)", source.read_text(), re.MULTILINE)
    assert kind_of(name, KERNELS) == "matmul"


def test_without_matching_bindings_a_warning_names_the_remedy(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    with pytest.warns(UserWarning, match=r"pip install 'cuda-bindings==99\.\*'"):
        assert not hopper.has_bindings.__wrapped__()


def test_few_tokens_odd_sizes_and_unaligned_weights_are_left_to_cublas(monkeypatch):
    monkeypatch.setattr(hopper, "has_kernels_for", lambda _: True)
    x = torch.empty(hopper.FEWEST_TOKENS, 16, dtype=torch.bfloat16)
    weight = x.new_empty(24, 16)
    assert hopper.suits(x, [weight, None])
    assert not hopper.suits(x[1:], [weight])
    assert not hopper.suits(x, [weight], [20])
    for unsuited in (weight[:20], weight.T, weight.half(), weight.flatten()[1:129].view(8, 16)):
        assert not hopper.suits(x, [unsuited])


@pytest.mark.parametrize(("columns", "width"), [(3584, 224), (4096, 256), (512, 128)])
def test_the_tiles_width_fills_the_last_wave(columns, width):
    assert hopper.best_columns(4096, columns, 132) == width


@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("gate_up_matmul", hopper.GATE_UP | {"RANK": 16, "TERM_DEPTH": 32, "DROPOUT": 0}),
        ("gate_up_matmul", hopper.GATE_UP | {"RANK": 16, "TERM_DEPTH": 32, "DROPOUT": 1}),
        ("gate_up_matmul", hopper.GATE_UP | {"RANK": 0, "TERM_DEPTH": 0, "DROPOUT": 0}),
        ("gate_up_matmul", hopper.GATE_UP | {"RANK": 0, "TERM_DEPTH": 256, "DROPOUT": 0}),
        ("gate_up_backward_matmul", hopper.GATE_UP_BACKWARD | {"RANK": 16, "THIN_PRODUCTS": 1, "DROPOUT": 0}),
        ("gate_up_backward_matmul", hopper.GATE_UP_BACKWARD | {"RANK": 16, "THIN_PRODUCTS": 1, "DROPOUT": 1}),
        ("gate_up_backward_matmul", hopper.GATE_UP_BACKWARD | {"RANK": 32, "THIN_PRODUCTS": 1, "DROPOUT": 0}),
        ("gate_up_backward_matmul", hopper.GATE_UP_BACKWARD | {"RANK": 64, "THIN_PRODUCTS": 0, "DROPOUT": 1}),
        ("gate_up_backward_matmul", hopper.GATE_UP_BACKWARD | {"RANK": 256, "THIN_PRODUCTS": 0, "DROPOUT": 0}),
        ("summed_matmuls", hopper.PROJECT | {"COLUMNS": 256, "TRANSPOSED": 0, "TERM_DEPTH": 8}),
        ("summed_matmuls", hopper.PROJECT | {"COLUMNS": 224, "TRANSPOSED": 1, "TERM_DEPTH": 384}),
        ("summed_matmuls", hopper.PROJECT | {"COLUMNS": 256, "TRANSPOSED": 1, "TERM_DEPTH": 0}),
    ],
)
def test_a_kernel_builds_with_its_sums_in_registers_and_its_products_asynchronous(name, constants):
    pytest.importorskip("cuda.bindings")
    code, report = build(name, **constants | hopper.activation_constants(GEGLU))
    assert code.startswith(b"\x7fELF")
    most_spilled = 64 if constants.get("DROPOUT") else 32  # The sums alone would be 512 bytes or more.
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= most_spilled
    assert "Performance Loss" not in report


def draw(*shape, size=1.0):
    return (size * torch.randn(shape, device="cuda")).bfloat16()


def in_float32(nested):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.float() if x.ndim else x, nested)  # Not a seed.


def new_dropout():
    return Dropout(torch.randint(2**62, (), device="cuda"), RATE)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("tokens", "depth", "width", "rank", "is_one_layer", "activation"),
    [
        (1001, 520, 776, 16, False, SWIGLU),
        (3, 8, 8, 8, False, SWIGLU),
        (4500, 200, 5000, 64, False, GEGLU),
        (4500, 1024, 5000, 24, True, SWIGLU),
        (2400, 64, 9000, 0, False, SWIGLU),
        (1001, 520, 5000, 136, False, SWIGLU),
        (9000, 64, 9000, 16, False, SWIGLU),  # More tiles for a cluster than its queue has slots.
    ],
)
@pytest.mark.parametrize("drops", [False, True])
def test_the_mlps_kernels_agree_with_float32(tokens, depth, width, rank, is_one_layer, activation, drops):
    torch.manual_seed(0)
    x, d_out = draw(2, tokens, depth)
    weights = draw(2, width, depth, size=depth**-0.5).unbind()
    down_weight = draw(depth, width, size=depth**-0.5)
    low = draw(tokens, rank if is_one_layer else 2 * rank)
    d_down_low = draw(tokens, rank) if rank else None
    adapters = hopper.Adapters(low, *draw(2, width, rank, size=0.2), 0.7, draw(rank, width, size=0.2))
    adapters = adapters._replace(down_dropout=new_dropout() if drops and rank <= hopper.MAX_RANK else None)
    adapters = adapters if rank else hopper.Adapters()

    def both_passes(forward, backward, inputs):
        x, d_out, weights, down_weight, d_down_low, adapters = inputs
        outs, d_outs = (x.new_full((tokens, 2 * width), torch.nan).chunk(2, 1) for _ in range(2))
        shapes = [low.shape, (width, rank), (width, rank), (rank, width)]
        d_low, d_gate_b, d_up_b, d_down_a = (torch.zeros(shape, device="cuda") for shape in shapes)
        sums = Sums(d_low[:, :rank], d_gate_b, d_low[:, -rank:], d_up_b, d_down_a)
        hidden, down_low = forward(x, weights, outs, adapters, activation)
        sums = sums if rank <= hopper.MAX_BACKWARD_RANK else None
        again = backward(d_out, down_weight, outs, d_outs, adapters, d_down_low, sums, activation)
        results = [hidden, *outs, *d_outs, down_low, again, *(sums if rank and sums else [])]
        return {index: result for index, result in enumerate(results) if result is not None}

    inputs = (x, d_out, weights, down_weight, d_down_low, adapters)
    found = both_passes(hopper.gate_and_up, hopper.gate_and_up_backward, inputs)
    wanted = both_passes(plain_gate_and_up, plain_backward, in_float32(inputs))
    assert found.keys() == wanted.keys()
    assert all(error < BFLOAT16_ERROR for error in errors(found, wanted).values()), errors(found, wanted)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "depths", "width", "rank"),
    [
        (1001, [520], 776, 8),
        (4096, [256, 72, 8], 3584, 48),
        (4090, [64], 4096, 200),
        (4096, [128, 128], 3072, 64),
        (2000, [512, 72, 72], 1024, 0),
    ],
)
def test_a_sum_of_products_agrees_with_float32(tokens, depths, width, rank, transposed):
    torch.manual_seed(0)

    def pair(depth):
        shape = (depth, width) if transposed else (width, depth)
        return draw(tokens, depth), draw(*shape, size=depth**-0.5)

    inputs = (list(map(pair, depths)), pair(rank) if rank else None, transposed, draw(width), draw(tokens, width))
    wanted = plain_sum(*in_float32(inputs))
    torch.testing.assert_close(hopper.sum_of_products(*inputs).float(), wanted, rtol=2**-8, atol=1e-3)


@pytest.mark.gpu
@on_hopper
def test_every_tile_is_made_when_streams_compete_and_a_graph_is_replayed():
    torch.manual_seed(0)
    factors = [(draw(tokens, 64), draw(9000, 64)) for tokens in (9000, 300, 5000)]  # Up to 19 tiles for a cluster.
    wanted = [left.float() @ right.float().T for left, right in factors]
    streams = [torch.cuda.Stream() for _ in factors]
    torch.cuda.synchronize()
    found = []
    for pair, stream in list(zip(factors, streams, strict=True)) * 4:
        with torch.cuda.stream(stream):
            found.append(hopper.sum_of_products([pair], None, False))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found += [hopper.sum_of_products([pair], None, False) for pair in factors]
    graph.replay()
    found[-1].zero_()
    graph.replay()
    for one, exact in zip(found, wanted * 5, strict=True):
        torch.testing.assert_close(one.float(), exact, rtol=2**-8, atol=1e-3)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("family", "lora", "kernels"), RECIPES)
def test_a_model_on_the_kernels_is_as_near_to_float32_as_peft_is(family, lora, kernels, monkeypatch):
    calls = count_calls({name: getattr(hopper, name) for name in PLAIN}, monkeypatch)
    model = lora_model(family, lora, hidden_size=64).bfloat16()
    inputs = batch(20, 31)
    exact = outcome(copy.deepcopy(model).float(), inputs)
    of_peft = errors(outcome(copy.deepcopy(model), inputs), exact)
    fused.apply(model)
    assert max(errors(outcome(model, inputs), exact).values()) < 2 * max(of_peft.values())
    assert set(calls) == kernels


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("family", "lora", "kernels"), DROPOUT_RECIPES)
def test_a_model_with_dropout_is_as_near_to_float32_as_peft_is_with_its_masks(family, lora, kernels, monkeypatch):
    calls = count_calls({name: getattr(hopper, name) for name in PLAIN}, monkeypatch)
    inputs = batch(20, 31)
    model = lora_model(family, lora | {"lora_dropout": RATE}, hidden_size=64).bfloat16()
    found, stock = with_the_same_masks(model, inputs)
    exact = outcome(copy.deepcopy(stock).float(), inputs)
    assert max(errors(found, exact).values()) < 2 * max(errors(outcome(stock, inputs), exact).values())
    assert set(calls) == kernels
