"""The gradients of the gated delta rule, cell by cell, once its backward scan is done. delta_scan.py has the names.

It takes two kernels, so that no product is transposed in registers. Triton 3.4 to 3.7.0 can get that wrong on Hopper.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import delta_scan
from .delta_scan import Chunks, decays_between, locate, padded, pairs_at, read, read_factors, write
from .low_rank import dot

# A tile's columns (for "heads", of the keys and then of the values), warps and pipeline stages. Chosen on an H100.
TILINGS: dict[str, tuple[int, ...]] = {"pairs": (64, 4, 2), "heads": (64, 64, 4, 2)}


@triton.jit
def sum_from_each(values: tl.tensor, document: tl.tensor) -> tl.tensor:
    """From each token to its document's end, so that not even rounding reaches the document before."""
    order = tl.arange(0, values.shape[0])
    follows = (order[None, :] >= order[:, None]) & (document[:, None] == document[None, :])
    return tl.sum(tl.where(follows, values[None, :], 0.0), 1)


@triton.jit(do_not_specialize=["length"])
def delta_pairs_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, log_decay: tl.tensor, beta: tl.tensor, documents: tl.tensor,
    updates: tl.tensor, d_out: tl.tensor, d_errors: tl.tensor, d_query_keys: tl.tensor, d_key_keys: tl.tensor,
    d_value: tl.tensor, d_log_decay: tl.tensor, d_beta: tl.tensor, length: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of `q @ k.T`, `k @ k.T` and the values, and what the gates get by them."""
    cell = tl.program_id(0).to(tl.int64)
    head, first, places = locate(cell, length, HEADS, CHUNK)
    tokens = first + places
    real = places < length
    share = tl.load(beta + tokens * HEADS + head, real, 0.0)
    d_scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    d_lower = tl.zeros((CHUNK, CHUNK), tl.float32)
    d_share = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VALUE, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        update = tl.trans(read(updates, tokens, real, head, columns, HEADS, VALUE))
        d_error = read(d_errors, tokens, real, head, columns, HEADS, VALUE)
        d_scores = dot(read(d_out, tokens, real, head, columns, HEADS, VALUE), update, d_scores)
        d_lower = dot(d_error, update, d_lower)
        d_share += tl.sum(d_error.to(tl.float32) * read(value, tokens, real, head, columns, HEADS, VALUE), 1)
        write(d_value, share[:, None] * d_error, tokens, real, head, columns, HEADS, VALUE)

    document = tl.load(documents + first + tl.minimum(places, length - 1))
    decays = decays_between(tl.cumsum(tl.load(log_decay + tokens * HEADS + head, real, 0.0), 0), document)
    is_below = places[:, None] > places[None, :]
    d_scores *= decays
    d_lower = tl.where(is_below, -d_lower * decays, 0.0)
    tl.store(d_query_keys + pairs_at(cell, CHUNK), d_scores)
    tl.store(d_key_keys + pairs_at(cell, CHUNK), d_lower * share[:, None])
    key_head = head // (HEADS // KEY_HEADS)
    q = read(query, tokens, real, key_head, tl.arange(0, KEYS), KEY_HEADS, KEY)
    k = read(key, tokens, real, key_head, tl.arange(0, KEYS), KEY_HEADS, KEY)
    by_share = d_lower * dot(k, tl.trans(k))
    tl.store(d_beta + tokens * HEADS + head, d_share + tl.sum(by_share, 1), real)
    d_logs = tl.where(is_below, d_scores * dot(q, tl.trans(k)), 0.0) + by_share * share[:, None]
    tl.store(d_log_decay + tokens * HEADS + head, sum_from_each(tl.sum(d_logs, 1) - tl.sum(d_logs, 0), document), real)


@triton.jit(do_not_specialize=["length"])
def delta_heads_kernel(
    query: tl.tensor, key: tl.tensor, factors: tl.tensor, states: tl.tensor, d_states: tl.tensor,
    updates: tl.tensor, d_out: tl.tensor, d_errors: tl.tensor, d_query_keys: tl.tensor, d_key_keys: tl.tensor,
    d_query: tl.tensor, d_key: tl.tensor, d_log_decay: tl.tensor, d_beta: tl.tensor, length: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of the queries and keys. It adds what the gates get through the states."""
    cell = tl.program_id(0).to(tl.int64)
    head, first, places = locate(cell, length, HEADS, CHUNK)
    tokens = first + places
    real = places < length
    key_head = head // (HEADS // KEY_HEADS)
    since_start, until_end, beta, whole = read_factors(factors, cell, CHUNK)
    by_queries = tl.zeros((CHUNK,), tl.float32)
    by_errors = tl.zeros((CHUNK,), tl.float32)
    by_updates = tl.zeros((CHUNK,), tl.float32)
    by_state = tl.zeros((KEYS,), tl.float32)
    for key_start in range(0, KEY, KEYS):
        keys = key_start + tl.arange(0, KEYS)
        d_q = tl.zeros((CHUNK, KEYS), tl.float32)
        d_reading = tl.zeros((CHUNK, KEYS), tl.float32)
        d_writing = tl.zeros((CHUNK, KEYS), tl.float32)
        for start in range(0, VALUE, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            state = read(states, cell * KEY + keys, keys < KEY, 0, columns, 1, VALUE)
            d_state = read(d_states, cell * KEY + keys, keys < KEY, 0, columns, 1, VALUE)
            by_state += tl.sum(state.to(tl.float32) * d_state, 1)
            d_q = dot(read(d_out, tokens, real, head, columns, HEADS, VALUE), tl.trans(state), d_q)
            d_reading = dot(read(d_errors, tokens, real, head, columns, HEADS, VALUE), tl.trans(state), d_reading)
            d_writing = dot(read(updates, tokens, real, head, columns, HEADS, VALUE), tl.trans(d_state), d_writing)
        q = read(query, tokens, real, key_head, keys, KEY_HEADS, KEY)
        k = read(key, tokens, real, key_head, keys, KEY_HEADS, KEY)
        by_queries += tl.sum(d_q * q, 1)
        by_errors += tl.sum(d_reading * k, 1)
        by_updates += tl.sum(d_writing * k, 1)
        d_k = until_end[:, None] * d_writing - (beta * since_start)[:, None] * d_reading
        d_scores = tl.load(d_query_keys + pairs_at(cell, CHUNK))
        d_lower = tl.load(d_key_keys + pairs_at(cell, CHUNK))
        write(d_query, dot(d_scores, k, since_start[:, None] * d_q), tokens, real, head, keys, HEADS, KEY)
        d_k = dot(tl.trans(d_scores), q, d_k)
        d_k = dot(d_lower, k, d_k)
        write(d_key, dot(tl.trans(d_lower), k, d_k), tokens, real, head, keys, HEADS, KEY)

    d_since_start = since_start * (by_queries - beta * by_errors)
    d_until_end = until_end * by_updates
    d_logs = tl.sum(tl.where(places[None, :] >= places[:, None], d_since_start[None, :], d_until_end[None, :]), 1)
    at = tokens * HEADS + head
    d_logs += whole * tl.sum(by_state) + tl.load(d_log_decay + at, real, 0.0)
    d_share = tl.load(d_beta + at, real, 0.0) - since_start * by_errors
    tl.debug_barrier()  # Several threads may hold one token's sums.
    tl.store(d_log_decay + at, d_logs, real)
    tl.store(d_beta + at, d_share, real)


def tiling(name: str, key: Tensor, value: Tensor) -> dict[str, int]:
    *keys, columns, warps, stages = TILINGS[name]
    sizes = {"KEYS": min([*keys, padded(key.shape[3])]), "COLUMNS": min(columns, padded(value.shape[3]))}
    return delta_scan.sizes_of(key, value) | sizes | {"num_warps": warps, "num_stages": stages}


def gradients(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor, chunks: Chunks,
    updates: Tensor, states: Tensor, d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Of the first five. Those of the queries and keys have a head for each value head, and are still to be summed."""
    d_errors, d_states = delta_scan.scan_backward(query, key, d_out, chunks)
    shared = (updates, d_out, d_errors, torch.empty_like(chunks.scores), torch.empty_like(chunks.scores))
    d_query, d_key = key.new_empty(2, *value.shape[:3], key.shape[3])
    d_value = torch.empty_like(value)
    d_gates = (torch.empty_like(log_decay), torch.empty_like(beta))
    grid = (len(states),)
    delta_pairs_kernel[grid](
        query, key, value, log_decay, beta, documents, *shared, d_value, *d_gates, **tiling("pairs", key, value)
    )
    delta_heads_kernel[grid](
        query, key, chunks.factors, states, d_states, *shared, d_query, d_key, *d_gates, **tiling("heads", key, value)
    )
    return d_query, d_key, d_value, *d_gates
