"""Models whose loss depends on a row's padding, or on a document's place in it, are found by what they do."""

import forked
import pytest
import torch
from harness import INTERPRETED, built, codes, options_for
from reference import ROWS, padded, stock_model, write_checkpoint, write_rows

from benchmarks import small_configs
from peftbench.core.check.outcomes import stock_outcome
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.parallel.world import join_world
from peftbench.core.prepare import prepare_job
from peftbench.core.row_probes import finds_fault, probe_rows

SHORT = [ROWS[0][:12], ROWS[3][:9]]
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0, 1.5, 2.0, 3.0, 6.0, 8.0, 16.0, 32.0]}
LONGROPE = {
    "original_max_position_embeddings": 16,
    "max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, **FACTORS},
}
DYNAMIC = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}}
LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layers": [1, 0]}
MODELS = {
    "longrope": ("phi3", LONGROPE),
    "dynamic": ("llama", DYNAMIC),
    "plain": ("mixtral", {"num_local_experts": 4, "sliding_window": 6}),
    "temperature": ("llama4_text", LLAMA4 | {"floor_scale": 12}),
    "steady temperature": ("llama4_text", LLAMA4),
}


@pytest.fixture
def job(tmp_path):
    def write(name, rows=SHORT):
        family, changes = MODELS[name]
        folder = write_checkpoint(tmp_path / "model", family, **changes)
        return f"--model {folder} --load-weights --dataset {write_rows(tmp_path / 'rows.jsonl', rows)}"

    return write


def probed(flags):
    with built(flags) as (trainer, data, world):
        report = new_report(data.options)
        probe_rows(trainer, data, world, report)
        assert trainer.model.training
    return codes(report.result)


@pytest.mark.parametrize(
    ("model", "rows", "flags", "warns"),
    [
        ("longrope", SHORT, "", True),
        ("longrope", SHORT, "--dtype bfloat16 --loss chunked --strategy fsdp2", True),
        ("longrope", SHORT, "--seq-length 16", False),
        ("longrope", [ROWS[3]], "", False),  # It is past the switch even alone.
        ("longrope", [*SHORT, ROWS[3]], "--var-seq-length", False),
        ("longrope", [*SHORT, ROWS[3]], "--var-seq-length --mbs 2", True),
        ("longrope", [*SHORT, ROWS[3]], "--packing", True),
        ("dynamic", SHORT, "", True),
        ("plain", SHORT, "", False),
        ("plain", [*SHORT, ROWS[3]], "--packing --dtype bfloat16", False),
        ("steady temperature", SHORT, "--packing --attn-implementation eager", False),
    ],
)
def test_padding_or_a_longer_neighbour_that_changes_the_loss_is_warned_of(model, rows, flags, warns, job):
    assert probed(f"{job(model, rows)} {flags}") == ["loss_depends_on_padding"] * warns


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packing_is_refused_where_a_documents_place_matters(dtype, job):
    with pytest.raises(InputError, match="by its place in a packed row"):
        probed(f"{job('temperature')} --packing --attn-implementation eager --dtype {dtype}")


@pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("error:A fused block runs its stock code")
def test_fused_blocks_are_probed_on_their_own_route(job):
    flags = f"{job('longrope', [*SHORT, ROWS[3]])} --packing --kernels fused --fixed-num-hidden-layers 1"
    assert probed(flags) == ["loss_depends_on_padding"]


def test_an_error_counts_only_if_a_second_document_has_it_at_the_same_spot():
    world = join_world(options_for(""))
    assert finds_fault([[0, 1, 0], [0, 1, 1]].__getitem__, 0.5, world)
    assert not finds_fault([[0, 1, 0], [1, 0, 1]].__getitem__, 0.5, world)


def test_the_checks_reference_is_each_row_alone(job, tmp_path):
    rows = [SHORT[0], ROWS[3]]
    options = options_for(f"{job('longrope', rows)} --mbs 2 --method full")
    world = join_world(options)
    prepared = prepare_job(options, world, new_report(options))
    found = stock_outcome(prepared.plan, prepared.data, world, in_float32=True).loss
    model = stock_model(tmp_path / "model")
    with torch.no_grad():
        summed = sum(model(**padded([row])).loss.item() * (len(row) - 1) for row in rows)
        together = model(**padded(rows)).loss.item()
    assert found == pytest.approx(summed / (sum(map(len, rows)) - 2), rel=1e-6)
    assert found != pytest.approx(together, rel=1e-4)


def test_a_check_that_fails_by_padding_says_so_and_its_remedy_passes(job, bench):
    flags = f"{job('longrope')} --check"
    failed = bench(flags)
    assert (failed["exit"], "when it is padded to 32" in failed["error"]) == (4, True)
    assert bench(f"{flags} --var-seq-length")["check"]["passed"]


def test_a_run_probes_its_rows_before_its_steps(job, bench):
    assert "loss_depends_on_padding" in codes(bench(job("longrope")))
    refused = bench(f"{job('temperature')} --packing --attn-implementation eager")
    assert (refused["exit"], refused["steps"]) == (2, [])


def test_two_ranks_probe_their_rows_together(job, tmp_path):
    result = forked.run(2, tmp_path, f"{job('longrope')} --max-steps 3")
    assert (result["exits"], "loss_depends_on_padding" in codes(result)) == ([0, 0], True)


def test_blocks_that_are_known_by_their_class_are_found_once_they_are_sharded(tmp_path, bench):
    small_configs.small_config("hrm_text").save_pretrained(tmp_path)
    result = bench(f"--model {tmp_path} --strategy fsdp2 --var-seq-length --mbs 2")
    assert (result["exit"], result["error"]) == (0, None)
