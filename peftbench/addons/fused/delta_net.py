"""Qwen3.5's linear attention, from the outputs of its four projections to the input of its last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..linear_attention import number_documents
from . import convolution, delta_gradients, delta_scan
from .convolution import Part
from .gates import OutputGate

PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")


def parts_of(module: Any) -> list[Part]:
    keys = module.num_k_heads * module.head_k_dim
    return [
        Part(0, module.num_k_heads, module.head_k_dim, module.head_k_dim**-0.5),
        Part(keys, module.num_k_heads, module.head_k_dim, 1.0),
        Part(2 * keys, module.num_v_heads, module.head_v_dim, None),
    ]


def own_weights(module: Any) -> list[Tensor]:
    """Those outside its projections. The kernels make no gradients for them."""
    return [module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight]


def gates_of(module: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of each token's decay, and its beta."""
    return -module.A_log.float().exp() * F.softplus(a.float() + module.dt_bias), b.float().sigmoid()


class DeltaRule(torch.autograd.Function):
    """The convolution and the rule. Returns the output, and each row's last state. The convolution is redone."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, log_decay: Tensor, beta: Tensor, taps: Tensor, documents: Tensor, parts: list[Part]
    ) -> tuple[Tensor, Tensor]:
        query, key, value = convolution.make_heads(x, taps, documents, parts)
        chunks = delta_scan.prepare_chunks(query, key, value, log_decay, beta, documents)
        out, updates, states, last_state = delta_scan.scan(query, key, value, chunks)
        ctx.parts = parts
        ctx.save_for_backward(x, log_decay, beta, taps, documents, updates, states, *chunks)
        ctx.mark_non_differentiable(last_state)
        ctx.set_materialize_grads(False)
        return out, last_state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, _d_last_state: None) -> tuple[Any, ...]:
        x, log_decay, beta, taps, documents, updates, states, *of_chunks = ctx.saved_tensors
        query, key, value = convolution.make_heads(x, taps, documents, ctx.parts)
        chunks = delta_scan.Chunks(*of_chunks)
        *d_heads, d_log_decay, d_beta = delta_gradients.gradients(
            query, key, value, log_decay, beta, documents, chunks, updates, states, d_out.contiguous()
        )
        del query, key, value
        d_x = convolution.input_gradient(x, taps, documents, ctx.parts, d_heads)
        return d_x, d_log_decay, d_beta, None, None, None


def documents_of(x: Tensor, inputs: dict[str, Any], cache: Any) -> Tensor:
    """From a block's inputs. With a cache, transformers' masks take a row for one document."""
    if cache is not None and inputs.get("cu_seq_lens_q") is not None:
        raise ValueError("Packed rows cannot be kept apart with a cache. Pass use_cache=False.")
    return number_documents(len(x), x.shape[1], inputs if cache is None else {}, x.device)


def mix(module: Any, outs: list[Tensor], documents: Tensor, cache: Any) -> Tensor:
    """`documents` is rows x length, and numbers each token's document. A `cache` must be empty, and is filled."""
    x, gate, b, a = (out.view(*documents.shape, -1) for out in outs)
    taps = module.conv1d.weight[:, 0].T.contiguous()
    mixed, last_state = DeltaRule.apply(x.contiguous(), *gates_of(module, a, b), taps, documents, parts_of(module))
    if cache is not None:
        cache.update_conv_state(x.detach().mT, module.layer_idx, conv_kernel_size=len(taps))
        cache.update_recurrent_state(last_state, module.layer_idx)
    size = module.head_v_dim
    norm = module.norm
    gated = OutputGate.apply(mixed.view(-1, size), gate.reshape(-1, size), norm.weight, norm.variance_epsilon)
    return gated.view(documents.numel(), -1)
