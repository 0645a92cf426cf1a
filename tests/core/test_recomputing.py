"""--checkpoint-blocks and --keep-attention, and what `plan` makes of them and of offloading."""

from collections import Counter

import pytest
import torch
from harness import INTERPRETED, built, first_step, options_for
from torch.utils._python_dispatch import TorchDispatchMode

from peftbench.commands import plan
from peftbench.commands.plan.estimate import Estimate
from peftbench.commands.plan.ledger import ACTIVATIONS
from peftbench.core.model.structure import find_blocks

DEEP = "--fixed-num-hidden-layers 3 --seq-length 24"
CHECKPOINTED = f"{DEEP} --gradient-checkpointing"


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[str(func)] += 1
        return func(*args, **kwargs or {})


def attention_passes(flags):
    """How often a step computes attention forward, and its gradients."""
    with built(flags) as (trainer, data, world), Operators() as operators:
        batch = next(data.step(0, world))
        trainer.root(batch.input_ids, batch.labels, batch.mask, **batch.packing).backward()
        gradients = {name: weight.grad for name, weight in trainer.trainable().items()}
    names = ["aten._scaled_dot_product_flash_attention_for_cpu.default", "peftbench.varlen.default"]
    return sum(operators.counts[name] for name in names), gradients


@pytest.mark.parametrize(
    ("job", "flags", "passes"),
    [
        ("", "", 6),
        ("", "--checkpoint-blocks 2", 5),
        ("", "--keep-attention", 3),
        ("", "--keep-attention-blocks 2", 4),
        ("", "--keep-attention --keep-attention-blocks 1 --checkpoint-blocks 2", 4),
        ("", "--keep-attention --keep-attention-blocks 9", 3),
        ("--packing", "--keep-attention --checkpoint-blocks 9", 3),
        pytest.param(
            "--kernels fused", "--keep-attention", 3, marks=pytest.mark.skipif(not INTERPRETED, reason="Triton")
        ),
    ],
)
def test_only_what_is_asked_for_is_recomputed_and_the_gradients_stay(job, flags, passes):
    found, gradients = attention_passes(f"{CHECKPOINTED} {job} {flags}")
    _, wanted = attention_passes(f"{DEEP} {job.replace('fused', 'stock')}")
    assert found == passes
    torch.testing.assert_close(gradients, wanted, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--checkpoint-blocks 1", "need --gradient-checkpointing"),
        ("--keep-attention-blocks 1", "need --gradient-checkpointing"),
        ("--gradient-checkpointing --keep-attention --jit-backend inductor", "--jit-backend eager"),
    ],
)
def test_what_would_do_nothing_is_refused(flags, words, capsys):
    with pytest.raises(SystemExit):
        first_step(flags)
    assert words in capsys.readouterr().err


def test_turning_it_off_also_drops_its_number_of_blocks():
    job = options_for("--gradient-checkpointing --keep-attention --keep-attention-blocks 1 --no-keep-attention")
    assert (job.keep_attention, job.keep_attention_blocks) == (False, None)


@pytest.mark.parametrize(("blocks", "warns"), [(1, False), (2, True)])
def test_more_blocks_than_are_checkpointed_get_a_warning(blocks, warns, bench):
    result = bench(f"--gradient-checkpointing --checkpoint-blocks 1 --keep-attention-blocks {blocks}")
    assert ("flag_unused" in [warning["code"] for warning in result["warnings"]]) == warns


def test_it_is_the_last_of_the_checkpointed_blocks_that_keep_attention():
    flags = f"{CHECKPOINTED} --checkpoint-blocks 2 --keep-attention --keep-attention-blocks 1"
    with built(flags) as (trainer, _, _):
        keywords = [getattr(block.forward, "keywords", {}) for block in find_blocks(trainer.model)]
    assert ["context_fn" in given for given in keywords] == [False, True, False]


def activations(flags):
    own, job = plan.read_arguments(f"--model tiny --seq-length 512 --mbs 4 --gradient-checkpointing {flags}".split())
    planner = plan.planner.make_planner(own, job, {"warnings": []})
    traced = Estimate(planner.model, planner.config, job)
    traced.add(job.mbs)
    return max(sizes[ACTIVATIONS] for sizes in traced.at(job.mbs).values())


def test_plan_counts_attentions_output_in_the_blocks_that_keep_it():
    deep = "--fixed-num-hidden-layers 9 --keep-attention"
    few, more, every = (
        activations(f"{deep} {flag}") for flag in ("--keep-attention-blocks 3", "--keep-attention-blocks 5", "")
    )
    assert every - more == 2 * (more - few) > 0


def test_plan_holds_no_offloaded_block_however_deep_the_model():
    few, many = (activations(f"--fixed-num-hidden-layers {layers} --activation-offload") for layers in (4, 40))
    assert few == many < activations("--fixed-num-hidden-layers 4")
