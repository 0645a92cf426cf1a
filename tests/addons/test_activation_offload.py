"""--activation-offload."""

import gc
from unittest.mock import Mock

import pytest
import torch
from harness import BACKENDS, built, first_step
from reference import assert_matches_stock
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--gradient-checkpointing",
        "--method full --strategy fsdp2",
        f"--jit-backend {BACKENDS[2]} --gradient-checkpointing --lora-targets k_proj",
    ],
)
def test_offloading_changes_no_gradient(flags, llama, rows_file):
    job = f"--model {llama} --load-weights --dataset {rows_file} --mbs 4 --grad-acc-steps 2 --activation-offload"
    assert_matches_stock(first_step(f"{job} {flags}"), llama, targets=["k_proj"] if "k_proj" in flags else "all-linear")


class Computed(TorchDispatchMode):
    """Follows the storages that computations write, which leaves out the host's copies."""

    def __init__(self):
        super().__init__()
        self.made = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if isinstance(output, torch.Tensor) and output.dtype == torch.float32 and not func.is_view:
            self.made[StorageWeakRef(output.untyped_storage())] = output.untyped_storage().nbytes()
        return output

    def alive(self):
        gc.collect()
        return sum(size for storage, size in self.made.items() if not storage.expired())


@pytest.mark.parametrize("more", ["", "--gradient-checkpointing"])
def test_what_is_offloaded_is_let_go(more):
    alive = []
    for flag in ("", "--activation-offload"):
        with built(f"--fixed-num-hidden-layers 6 --mbs 8 {more} {flag}") as (trainer, data, world):
            batch = next(data.step(0, world))
            with Computed() as watch:
                loss = trainer.root(batch.input_ids, batch.labels, None)
            alive.append(watch.alive())
            loss.backward()
    assert alive[0] - alive[1] == pytest.approx(trainer.offloader.most_bytes, 0.25)
    assert alive[1] < alive[0] * (0.7 if more else 0.3)


def test_a_host_that_fills_up_is_reported_as_out_of_memory(bench, monkeypatch):
    monkeypatch.setattr("peftbench.addons.activation_offload.psutil", Mock(virtual_memory=lambda: Mock(available=999)))
    result = bench("--activation-offload")
    assert (result["exit"], "no room for more of --activation-offload" in result["error"]) == (3, True)
