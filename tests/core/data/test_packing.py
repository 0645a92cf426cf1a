import itertools

import forked
import numpy as np
import pytest
import torch
from harness import BACKENDS, first_step, options_for
from hypothesis import given
from hypothesis import strategies as st
from reference import GPT2, ROWS, assert_matches_stock, small_config, write_checkpoint

from peftbench.core.data.load import load_data
from peftbench.core.data.packing import OPEN_ROWS, pack
from peftbench.core.environment import new_report
from peftbench.core.model.config import load_config

TARGETS = ["k_proj"]


def data_for(flags):
    options = options_for(flags)
    return load_data(load_config(options)[0], options, new_report(options))


def assert_as_one_by_one(found, folder, job, rows=2, **how):
    data = data_for(f"--model {folder} {job} --mbs {rows}")
    documents = [ROWS[number % len(ROWS)] for row in range(rows) for number in data.members(row)]
    assert len(documents) > rows + 1
    assert (found["tokens"], found["targets"]) == (sum(map(len, documents)), sum(len(one) - 1 for one in documents))
    assert_matches_stock(found, folder, documents, **how)


@pytest.fixture
def job(rows_file):
    return f"--load-weights --dataset {rows_file} --packing --seq-length 60"


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--jit-backend {backend}" for backend in BACKENDS),
        "--loss chunked --gradient-checkpointing",
        "--attn-implementation eager",
    ],
)
def test_packed_documents_give_the_loss_and_gradients_that_they_give_alone(flags, job, llama):
    found = first_step(f"--model {llama} {job} --mbs 2 --lora-targets k_proj {flags}")
    assert_as_one_by_one(found, llama, job, targets=TARGETS)
    assert found["compile"]["fallbacks"] == []


@pytest.mark.parametrize(("family", "changes"), [("phi3", {"sliding_window": 8}), ("gpt2", GPT2), ("mixtral", {})])
def test_windows_learned_positions_and_experts_pack_too(family, changes, job, tmp_path):
    write_checkpoint(tmp_path, family, **changes)
    assert_as_one_by_one(first_step(f"--model {tmp_path} {job} --grad-acc-steps 2"), tmp_path, job)


def test_two_ranks_share_out_the_packed_rows(job, llama, tmp_path):
    cases = {name: (first_step, f"--model {llama} {job} --strategy {name}") for name in ("ddp", "fsdp2")}
    for found in forked.on_ranks(2, tmp_path, cases).values():
        assert_as_one_by_one(found, llama, job)


def test_rows_of_any_number_of_documents_need_no_new_graph(bench, monkeypatch):
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda _: lambda graph, _: graph.forward)
    result = bench("--packing --jit-backend inductor --mbs 2 --max-steps 20 --skip-iters 0 --check")
    assert len({step["tokens"] - step["targets"] for step in result["steps"]}) > 2
    assert (result["exit"], result["compile"]["graphs"], result["compile"]["recompiles_while_timed"]) == (0, 2, 0)


def test_attention_flops_follow_the_documents_and_not_the_row(tmp_path, bench):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8]}')
    speed = bench(f"--packing --dataset {tmp_path}/a.jsonl --lora-rank 8")["throughput"]
    per_token = speed["model_flops_per_second_per_gpu"] / speed["tokens_per_second_per_gpu"]
    assert per_token == pytest.approx(458_752 + 6 * 8 * 64 * 2)


@pytest.mark.parametrize(
    ("family", "changes", "flags", "words"),
    [
        ("mamba", {}, "", "is recurrent"),
        ("mamba", {}, "--attn-implementation eager", "see the one before it"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "", "see the one before it"),
        ("bloom", {}, "--attn-implementation eager", "see the one before it"),
        ("phimoe", {"num_local_experts": 4, "sliding_window": 4}, "", "window only as a mask"),
        ("gemma2", {"head_dim": 16}, "--attn-implementation sdpa", "--attn-implementation"),
    ],
)
def test_a_model_that_cannot_keep_documents_apart_is_refused(family, changes, flags, words, tmp_path, bench):
    small_config(family, **changes).save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --packing {flags}")
    assert (result["exit"], result["steps"]) == (2, [])
    assert words in result["error"]


@given(st.lists(st.integers(2, 50), min_size=1, max_size=30), st.integers(50, 200))
def test_each_document_is_packed_once_and_whole(lengths, width):
    rows = list(itertools.islice(pack(lengths, width), 60))
    taken = list(itertools.chain(*rows))
    assert all(0 < sum(lengths[number % len(lengths)] for number in row) <= width for row in rows)
    assert len(set(taken)) == len(taken)
    waiting = set(range(max(taken))) - set(taken)
    assert sum(lengths[number % len(lengths)] for number in waiting) <= OPEN_ROWS * width


def test_documents_of_50_to_1000_tokens_fill_rows_of_4096():
    lengths = np.random.default_rng(0).integers(50, 1001, 2000)
    rows = list(itertools.islice(pack(lengths.tolist(), 4096), 20))
    assert sum(lengths[row].sum() for row in rows) > 0.97 * 20 * 4096
