"""DDP as a CUDA graph records it, here on gloo and with no graph."""

from unittest.mock import patch

import forked
import pytest
import torch
from harness import first_step, meta_model_for, options_for
from reference import assert_matches_stock

from peftbench.commands import plan
from peftbench.core.model.structure import weight_groups
from peftbench.core.options import altered
from peftbench.core.parallel import averaging
from peftbench.core.parallel.traffic import count_traffic

SMALL_SLICE = 4000  # Bytes. It cuts matrices, and joins vectors.
MIXED = "--dtype bfloat16 --adapter-dtype float32 --modules-to-save lm_head"


def as_recorded(flags):
    """A CPU refuses the flag itself."""
    return altered(options_for(f"--strategy ddp {flags}"), cuda_graphs=True)


def recorded_step(flags, world):
    slice_bytes = SMALL_SLICE if "full" in flags else averaging.SLICE_BYTES
    with (
        patch("harness.options_for", as_recorded),
        patch.object(averaging, "SLICE_BYTES", slice_bytes),
        patch.object(averaging.dist, "all_reduce", wraps=averaging.dist.all_reduce) as all_reduce,
    ):
        found = first_step(flags, world)
    options = as_recorded(flags)
    counted = count_traffic(weight_groups(meta_model_for(options)), options)
    sent = [(call.args[0].nbytes, call.args[0].dtype) for call in all_reduce.call_args_list]
    return found | {"sent": sent, "counted": [(one.size, one.count) for one in counted]}


@pytest.fixture(scope="module")
def job(tied, rows_file):
    return f"--model {tied} --load-weights --dataset {rows_file} --seq-length 40"


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, job):
    recipes = ["--method lora", "--method full", MIXED, "--reduce-dtype bfloat16"]
    cases = {flags: (recorded_step, f"{job} --mbs 2 --grad-acc-steps 2 {flags}") for flags in recipes}
    cases["wrapped"] = (first_step, f"{job} --mbs 2 --grad-acc-steps 2 --strategy ddp {MIXED}")
    return forked.on_ranks(2, tmp_path_factory.mktemp("ranks"), cases)


@pytest.mark.parametrize("flags", ["--method lora", "--method full"])
def test_two_ranks_that_accumulate_give_the_loss_and_gradients_of_one(flags, two_ranks, job, tied):
    found = two_ranks[flags]
    assert_matches_stock(found, tied)
    one = first_step(f"{job} --mbs 8 {flags}")
    assert (found["loss"], found["grad_norm"]) == pytest.approx((one["loss"], one["grad_norm"]), 1e-4)


def test_gradients_of_two_dtypes_are_those_of_torchs_ddp(two_ranks):
    torch.testing.assert_close(two_ranks[MIXED]["gradients"], two_ranks["wrapped"]["gradients"])
    assert [dtype for _, dtype in two_ranks[MIXED]["sent"]] == [torch.float32] * 2


@pytest.mark.parametrize(("flags", "dtype"), [("--method lora", "float32"), ("--reduce-dtype bfloat16", "bfloat16")])
def test_adapters_take_one_all_reduce_a_step_of_the_counted_size(flags, dtype, two_ranks):
    [(size, sent_dtype)] = two_ranks[flags]["sent"]
    assert (two_ranks[flags]["counted"], sent_dtype) == ([(size, 1)], getattr(torch, dtype))


def test_large_gradients_go_in_slices_and_each_element_once(two_ranks):
    found = two_ranks["--method full"]
    sizes = [size for size, _ in found["sent"]]
    assert max(sizes) <= SMALL_SLICE < sum(sizes) == sum(gradient.nbytes for gradient in found["gradients"].values())


def test_plan_keeps_the_graph_under_ddp_with_no_buckets_and_no_overlap():
    own, job = plan.read_arguments(["--model=tiny", "--seq-length=512", "--cuda-graphs"])
    planner = plan.planner.make_planner(own, job, {"warnings": []})
    ddp = plan.variant(job, 2, "ddp")
    alone, recorded, wrapped = map(planner.row, (job, ddp, altered(ddp, cuda_graphs=False)))
    assert alone["peak_bytes"] == recorded["peak_bytes"] < wrapped["peak_bytes"]
    high = "tokens_per_second_per_gpu_high"
    assert recorded["tokens_per_second_per_gpu_low"] == recorded[high] < wrapped[high]
