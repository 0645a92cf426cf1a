"""Triton's interpreter accepts code that its compiler refuses, so build the kernels for real GPUs, without one."""

import contextlib
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # That one block may have.
SHARED_MEMORY_BYTES = {capability: 1024 * size for capability, size in SHARED_MEMORY_KIB.items()}
TESTED = [86, 90]  # The least shared memory, and the most. docs/development.md says how to build for the others.
FIRST_WITH_FP8 = 89
VARLEN_BUILDS = 13  # On Hopper alone.


@pytest.mark.parametrize("capability", TESTED)
def test_every_kernel_builds_and_fits(capability, tmp_path):
    pytest.importorskip("triton")
    quickly = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)} | quickly
    command = [sys.executable, __file__, str(capability)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    sizes = [int(line) for line in done.stdout.split()]
    assert len(sizes) == 98 + (VARLEN_BUILDS if capability == 90 else 0)
    assert 0 < max(sizes) <= SHARED_MEMORY_BYTES[capability]


class Allocated(Exception):
    """The build has laid out its shared memory."""


@contextlib.contextmanager
def without_machine_code():
    """A build then ends as soon as its shared memory is known. The rest takes three quarters of the time."""
    from triton.backends.nvidia import compiler

    def allocate(backend, module, metadata, *rest, stock=compiler.CUDABackend.make_llir):
        def stop(earlier_passes, *_):
            earlier_passes.run(module, "allocate")
            raise Allocated

        with patch.object(compiler.nvidia.passes.ttgpuir, "add_to_llvmir", stop), pytest.raises(Allocated):
            stock(backend, module, metadata, *rest)
        metadata.update(name="unbuilt", shared=module.get_int_attr("ttg.shared"))
        return ""

    with patch.multiple(compiler.CUDABackend, make_llir=allocate, make_ptx=lambda *_: "", make_cubin=lambda *_: b""):
        yield


def needs_machine_code(capability, dtype, is_first_variant):
    """Outside float32, GPUs have their own matmuls, so each kernel gets it on all, and each variant on one."""
    if dtype == torch.float32:
        return capability == 86 and is_first_variant
    return capability == 90 or is_first_variant


def build_linear_attention(dtype):
    from peftbench.addons.fused.convolution import Part
    from peftbench.addons.fused.delta_net import DeltaRule
    from peftbench.addons.fused.gates import OutputGate

    parts = [Part(0, 1, 128, 0.1), Part(128, 1, 128, 1.0), Part(256, 2, 128, None)]
    x = torch.empty(1, 64, 512, dtype=dtype, requires_grad=True)
    gates = torch.empty(2, 1, 64, 2)
    out, _ = DeltaRule.apply(x, *gates, x.new_empty(4, 512), torch.zeros(1, 64, dtype=torch.int32), parts)
    OutputGate.apply(out.view(-1, 128), out.view(-1, 128), x.new_empty(128), 1e-6).sum().backward()


def build_varlen_attention():
    from peftbench.addons.fused import varlen

    for size in (64, 128, 256):  # Heads of 96 are padded to 128.
        heads = torch.empty(1, 2, 128, size, dtype=torch.bfloat16, requires_grad=True)
        sinks = heads.new_empty(2) if size == 64 else None
        varlen.attention(heads, heads, heads, None, None, None, sinks).sum().backward()


def print_shared_memory(capability, whole):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from peftbench.addons.fp8 import kernels
    from peftbench.addons.fused import (
        activation,
        dropout,
        expert_passes,
        grouped,
        low_rank,
        masks,
        nf4,
        pointwise,
        wide_heads,
    )

    variants = Counter()

    def build(kernel, *args, warmup, run=JITFunction.run, **kwargs):
        dtype = getattr(args[0], "base", args[0]).dtype  # A tensor descriptor has it in its base.
        variants[kernel, dtype] += 1
        is_built_whole = whole or needs_machine_code(capability, dtype, variants[kernel, dtype] == 1)
        with contextlib.nullcontext() if is_built_whole else without_machine_code():
            print(run(kernel, *args, warmup=True, **kwargs).metadata.shared)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )
    JITFunction.run = build
    x = empty(4096, 512)
    pointwise.norm(x, x[0], 1e-6)
    pointwise.norm_backward(x, x[0], 1e-6, x, x, x)
    pointwise.rotate(x.view(1, -1, 4, 128), empty(1, 4096, 128), empty(1, 4096, 128))
    pointwise.cross_entropy_(x, empty(4096, dtype=torch.long), empty(4096, dtype=torch.float32), -100)
    for dtype, rank in [(torch.float32, low_rank.MAX_RANK), (torch.bfloat16, 16), (torch.bfloat16, low_rank.MAX_RANK)]:
        x = x.to(dtype)
        term = low_rank.Term(x.new_empty(4096, rank), x.new_empty(512, rank), 2.0)
        a = x.new_empty(rank, 512)
        low_rank.swiglu(x, x, term, term, a)
        sums = low_rank.Sums(*[empty(4096, rank, dtype=torch.float32)] * 5)
        low_rank.swiglu_backward(x, x, x, x, x, term, term, a, term.low, sums)
        dropping = masks.Dropout(empty(1, dtype=torch.long), 0.05)
        low_rank.swiglu(x, x, term, term, a, dropping)
        low_rank.swiglu_backward(x, x, x, x, x, term, term, a, term.low, sums, dropping)
        stacked, three = a.repeat(3, 1), [(rank, dropping)] * 3
        low = dropout.shrink(x, stacked, three)
        dropout.add_input_gradient(x, stacked, three, low)
        dropout.shrink_backward(x, three, low)
    low_rank.expand(x, term, x[0], x, add=True)
    nf4.decode(empty(512, 64, dtype=torch.float32), empty(512, 8))
    pointwise.norm(x, x[0].float(), 1e-6, x.dtype, x)
    pointwise.cross_entropy_(x, empty(4096, dtype=torch.long), empty(4096, dtype=torch.float32), -100, 30.0)
    low_rank.swiglu_backward(x, x, x, x, x, term, term, a, term.low, sums, activation=activation.GEGLU)

    grouped.shared_memory_bytes = lambda _: SHARED_MEMORY_BYTES[capability]
    clamped = activation.Activation(1.702, limit=7.0, shift=1.0)
    for dtype, rank, gating in [(torch.bfloat16, 16, (clamped, True)), (torch.float32, 64, (activation.SWIGLU, False))]:
        stacks = []
        for inputs, outputs in [(2880, 1536), (768, 2880)]:
            a, b = (empty(4, rank, size, dtype=dtype).requires_grad_() for size in (inputs, outputs))
            stacks.append(expert_passes.Stack(empty(4, outputs, inputs, dtype=dtype).mT, None, a, b, 2.0))
        tokens = empty(64, 2880, dtype=dtype).requires_grad_()
        chosen = torch.zeros(64, 2, dtype=torch.long)
        weights = empty(64, 2, dtype=dtype)
        expert_passes.run_experts(tokens, chosen, weights, *stacks, expert_passes.Gating(*gating)).sum().backward()
    for dtype in (torch.bfloat16, torch.float32):
        build_linear_attention(dtype)
        wide = empty(1, 2, 128, 512, dtype=dtype).requires_grad_()
        wide_heads.float32_product = lambda left, right: (left @ right).float()
        wide_heads.attention(wide, wide, wide, 1.0, torch.tensor([0, 128], dtype=torch.int32)).sum().backward()
    if capability == 90:
        build_varlen_attention()
    target = GPUTarget("cuda", max(capability, FIRST_WITH_FP8), 32)
    weight, scales = kernels.quantise([x, x])
    kernels.transposed([weight], scales[:, 0], scales[0, 0])


if __name__ == "__main__":
    print_shared_memory(int(sys.argv[1]), "--whole" in sys.argv)
