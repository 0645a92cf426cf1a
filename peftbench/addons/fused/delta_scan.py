"""The gated delta rule in chunks: the forward pass, and the backward pass's scan. delta_gradients.py has the rest.

A head keeps a state `S`, of key size x value size. Each token decays it, moves what its key reads there towards its
value by the share `beta`, and then reads it with its query. For a chunk of tokens that is:

    updates = inverse @ (beta * (v - since_start * (k @ S)))
    out = since_start * (q @ S) + scores @ updates
    S = since_start[-1] * S + k.T @ (until_end * updates)

`since_start` and `until_end` are a token's decays from the chunk's start and to its end. `scores` is `q @ k.T`, and
`inverse` that of `1 + beta * (k @ k.T)` below the diagonal, both with the decays between tokens. Between documents the
decay is zero. A cell is one chunk of one value head. Tokens are rows x length x heads x head size, and contiguous.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import grouped
from .low_rank import dot

WIDEST_HEAD = 128  # The scans hold a head's keys whole.
CHUNK_TOKENS = {2: 64, 4: 16}  # By the bytes of an element. float32 has no tensor cores.
# Columns of the state that one program scans, warps and pipeline stages. Chosen on an H100. Triton 3.6 builds
# some other tilings of these kernels wrongly there, so run the GPU tests after a change.
TILINGS = {"scan": (32, 4, 3), "scan_backward": (32, 4, 3)}
CHUNKS_WARPS = 4
PIPELINE_BYTES = 200 * 1024  # A GPU with less shared memory takes one stage.


class Chunks(NamedTuple):
    """By cell, what does not depend on the state."""

    inverse: Tensor
    scores: Tensor
    factors: Tensor  # since_start, until_end and beta.


def padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def sizes_of(key: Tensor, value: Tensor) -> dict[str, Any]:
    return {
        "length": key.shape[1],
        "KEY_HEADS": key.shape[2],
        "KEY": key.shape[3],
        "HEADS": value.shape[2],
        "VALUE": value.shape[3],
        "CHUNK": CHUNK_TOKENS[key.element_size()],
    }


def cell_count(value: Tensor) -> int:
    rows, length, heads, _ = value.shape
    return rows * heads * triton.cdiv(length, CHUNK_TOKENS[value.element_size()])


@triton.jit
def locate(cell: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The cell's head, its row's first token, and its tokens' places in the row."""
    chunks = tl.cdiv(length, CHUNK)
    lane = cell // chunks
    return lane % HEADS, lane // HEADS * length, cell % chunks * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def read(
    x: tl.tensor, tokens: tl.tensor, real: tl.tensor, head: tl.tensor, columns: tl.tensor, HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at = (tokens[:, None] * HEADS + head) * SIZE + columns[None, :]
    return tl.load(x + at, real[:, None] & (columns[None, :] < SIZE), 0.0)


@triton.jit
def write(
    x: tl.tensor, values: tl.tensor, tokens: tl.tensor, real: tl.tensor, head: tl.tensor, columns: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    at = (tokens[:, None] * HEADS + head) * SIZE + columns[None, :]
    tl.store(x + at, values, real[:, None] & (columns[None, :] < SIZE))


@triton.jit
def pairs_at(cell: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The offsets of a cell's matrix of tokens x tokens."""
    return (cell * CHUNK + tl.arange(0, CHUNK)[:, None]) * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit
def read_factors(factors: tl.tensor, cell: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """since_start, until_end, beta, and the whole chunk's decay."""
    first = factors + cell * 3 * CHUNK
    at = first + tl.arange(0, CHUNK)
    return tl.load(at), tl.load(at + CHUNK), tl.load(at + 2 * CHUNK), tl.load(first + CHUNK - 1)


@triton.jit
def decays_between(log_sums: tl.tensor, document: tl.tensor) -> tl.tensor:
    """To the token of each row from that of each column."""
    order = tl.arange(0, log_sums.shape[0])
    reaches = (order[:, None] >= order[None, :]) & (document[:, None] == document[None, :])
    return tl.exp(tl.where(reaches, log_sums[:, None] - log_sums[None, :], -float("inf")))


@triton.jit
def invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of one plus a strictly lower triangle. Inverted blocks of the diagonal are joined in pairs, up to the whole."""
    row = tl.arange(0, lower.shape[0])[:, None]
    column = tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    size = 2
    while size < lower.shape[0]:
        joins = tl.where(((row ^ column) >= size) & ((row ^ column) < 2 * size), lower, 0.0).to(dtype)
        inverse -= dot(dot(inverse.to(dtype), joins).to(dtype), inverse.to(dtype))
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["length"])
def delta_chunks_kernel(
    query: tl.tensor, key: tl.tensor, log_decay: tl.tensor, beta: tl.tensor, documents: tl.tensor,
    inverse: tl.tensor, scores: tl.tensor, factors: tl.tensor, length: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0).to(tl.int64)
    head, first, places = locate(cell, length, HEADS, CHUNK)
    tokens = first + places
    real = places < length
    order = tl.arange(0, CHUNK)
    logs = tl.load(log_decay + tokens * HEADS + head, real, 0.0)
    log_sums = tl.cumsum(logs, 0)
    share = tl.load(beta + tokens * HEADS + head, real, 0.0)
    document = tl.load(documents + first + tl.minimum(places, length - 1))
    document_before = tl.load(documents + first + tl.maximum(tl.min(places) - 1, 0))
    decays = decays_between(log_sums, document)
    factors += cell * 3 * CHUNK + order
    tl.store(factors, tl.where(document == document_before, tl.exp(log_sums), 0.0))
    tl.store(factors + CHUNK, tl.sum(tl.where(order[:, None] == CHUNK - 1, decays, 0.0), 0))
    tl.store(factors + 2 * CHUNK, share)

    key_head = head // (HEADS // KEY_HEADS)
    q = read(query, tokens, real, key_head, tl.arange(0, KEYS), KEY_HEADS, KEY)
    k = read(key, tokens, real, key_head, tl.arange(0, KEYS), KEY_HEADS, KEY)
    tl.store(scores + pairs_at(cell, CHUNK), dot(q, tl.trans(k)) * decays)
    lower = tl.where(order[:, None] > order[None, :], dot(k, tl.trans(k)) * decays * share[:, None], 0.0)
    operands: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16  # No entry is large.
    tl.store(inverse + pairs_at(cell, CHUNK), invert(lower, operands))


def prepare_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor
) -> Chunks:
    """`log_decay` and `beta` are rows x length x value heads, in float32."""
    sizes = sizes_of(key, value)
    cells = cell_count(value)
    inverse, scores = key.new_empty(2, cells, sizes["CHUNK"], sizes["CHUNK"])
    chunks = Chunks(inverse, scores, beta.new_empty(cells, 3, sizes["CHUNK"]))
    delta_chunks_kernel[cells,](
        query, key, log_decay, beta, documents, *chunks, **sizes, KEYS=padded(key.shape[3]), num_warps=CHUNKS_WARPS
    )
    return chunks


@triton.jit(do_not_specialize=["length"])
def delta_scan_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, inverse: tl.tensor, scores: tl.tensor, factors: tl.tensor,
    out: tl.tensor, updates: tl.tensor, states: tl.tensor, last_state: tl.tensor, length: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) // tl.cdiv(VALUE, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(VALUE, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    head = lane % HEADS
    key_head = head // (HEADS // KEY_HEADS)
    keys = tl.arange(0, KEYS)
    chunks = tl.cdiv(length, CHUNK)
    state = tl.zeros((KEYS, COLUMNS), tl.float32)
    for chunk in range(chunks):
        cell = lane * chunks + chunk
        places = chunk * CHUNK + tl.arange(0, CHUNK)
        tokens = lane // HEADS * length + places
        real = places < length
        since_start, until_end, beta, whole = read_factors(factors, cell, CHUNK)
        q = read(query, tokens, real, key_head, keys, KEY_HEADS, KEY)
        k = read(key, tokens, real, key_head, keys, KEY_HEADS, KEY)
        v = read(value, tokens, real, head, columns, HEADS, VALUE)
        rounded = state.to(k.dtype)
        write(states, rounded, cell * KEY + keys, keys < KEY, 0, columns, 1, VALUE)
        errors = beta[:, None] * (v - since_start[:, None] * dot(k, rounded))
        update = dot(tl.load(inverse + pairs_at(cell, CHUNK)), errors.to(k.dtype))
        state = dot(tl.trans(k), (until_end[:, None] * update).to(k.dtype), whole * state)
        write(updates, update, tokens, real, head, columns, HEADS, VALUE)
        from_before = since_start[:, None] * dot(q, rounded)
        mixed = dot(tl.load(scores + pairs_at(cell, CHUNK)), update.to(k.dtype), from_before)
        write(out, mixed, tokens, real, head, columns, HEADS, VALUE)
    write(last_state, state, lane * KEY + keys, keys < KEY, 0, columns, 1, VALUE)


@triton.jit(do_not_specialize=["length"])
def delta_scan_backward_kernel(
    query: tl.tensor, key: tl.tensor, d_out: tl.tensor, inverse: tl.tensor, scores: tl.tensor, factors: tl.tensor,
    d_errors: tl.tensor, d_states: tl.tensor, length: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) // tl.cdiv(VALUE, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(VALUE, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    head = lane % HEADS
    key_head = head // (HEADS // KEY_HEADS)
    keys = tl.arange(0, KEYS)
    chunks = tl.cdiv(length, CHUNK)
    d_state = tl.zeros((KEYS, COLUMNS), tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        cell = lane * chunks + chunk
        places = chunk * CHUNK + tl.arange(0, CHUNK)
        tokens = lane // HEADS * length + places
        real = places < length
        since_start, until_end, beta, whole = read_factors(factors, cell, CHUNK)
        q = read(query, tokens, real, key_head, keys, KEY_HEADS, KEY)
        k = read(key, tokens, real, key_head, keys, KEY_HEADS, KEY)
        d_mixed = read(d_out, tokens, real, head, columns, HEADS, VALUE)
        rounded = d_state.to(k.dtype)
        write(d_states, rounded, cell * KEY + keys, keys < KEY, 0, columns, 1, VALUE)
        from_after = until_end[:, None] * dot(k, rounded)
        d_update = dot(tl.trans(tl.load(scores + pairs_at(cell, CHUNK))), d_mixed, from_after)
        d_error = dot(tl.trans(tl.load(inverse + pairs_at(cell, CHUNK))), d_update.to(k.dtype))
        write(d_errors, d_error, tokens, real, head, columns, HEADS, VALUE)
        d_state = dot(tl.trans(q), (since_start[:, None] * d_mixed).to(k.dtype), whole * d_state)
        d_state = dot(tl.trans(k), (-(beta * since_start)[:, None] * d_error).to(k.dtype), d_state)


def scan_launch(name: str, key: Tensor, value: Tensor) -> tuple[tuple[int], dict[str, Any]]:
    columns, warps, stages = TILINGS[name]
    rows, _, heads, size = value.shape
    if grouped.shared_memory_bytes(key.device) < PIPELINE_BYTES:
        stages = 1
    tiling = {"KEYS": padded(key.shape[3]), "COLUMNS": columns, "num_warps": warps, "num_stages": stages}
    return (rows * heads * triton.cdiv(size, columns),), sizes_of(key, value) | tiling


def scan(query: Tensor, key: Tensor, value: Tensor, chunks: Chunks) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the updates, the state before each cell, and the state after each row."""
    rows, _, heads, size = value.shape
    out = torch.empty_like(value)
    updates = torch.empty_like(value)
    states = key.new_empty(cell_count(value), key.shape[3], size)
    last_state = key.new_empty(rows, heads, key.shape[3], size, dtype=torch.float32)
    grid, launch = scan_launch("scan", key, value)
    delta_scan_kernel[grid](query, key, value, *chunks, out, updates, states, last_state, **launch)
    return out, updates, states, last_state


def scan_backward(query: Tensor, key: Tensor, d_out: Tensor, chunks: Chunks) -> tuple[Tensor, Tensor]:
    """The gradients of what `inverse` multiplies, and of the state after each cell."""
    d_errors = torch.empty_like(d_out)
    d_states = key.new_empty(cell_count(d_out), key.shape[3], d_out.shape[3])
    grid, launch = scan_launch("scan_backward", key, d_out)
    delta_scan_backward_kernel[grid](query, key, d_out, *chunks, d_errors, d_states, **launch)
    return d_errors, d_states
