"""Attention of one query for each head over a masked key-value cache, split along the keys (flash decoding).

    out[b, h] = softmax(scale * q[b, h] @ K[b, h // group].T, over the unmasked keys and the head's sink) @ V

One program takes BLOCK_KEYS keys of one key-value head, with all the query heads that share it, and writes their
normalised partial outputs and log-sum-exps. A second kernel merges the splits. A split whose keys are all masked
reads none of them, so time follows the sequence's length, and neither time nor bits follow the cache's capacity.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_KEYS = 64
BLOCK_SPLITS = 32
MIN_DOT_SIZE = 16  # of each dimension of tl.dot


@triton.jit(do_not_specialize=["capacity", "num_splits"])
def _attend_split(  # type: ignore[no-untyped-def]
    query,  # [batch * kv_heads, GROUP, KEY_DIM]
    keys,  # [batch * kv_heads, capacity, KEY_DIM]
    values,  # [batch * kv_heads, capacity, VALUE_DIM]
    mask,  # [batch, capacity]
    partials,  # [batch * heads, num_splits, VALUE_DIM]
    log_sums,  # [batch * heads, num_splits]
    scale,
    capacity,
    num_splits,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    split = tl.program_id(0) % num_splits
    kv_head = (tl.program_id(0) // num_splits).to(tl.int64)
    positions = split * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    is_seen = tl.load(mask + kv_head // KV_HEADS * capacity + positions, positions < capacity, other=0) != 0
    heads = kv_head * GROUP + tl.arange(0, BLOCK_GROUP)
    is_head = tl.arange(0, BLOCK_GROUP) < GROUP
    results = heads * num_splits + split
    if tl.max(is_seen.to(tl.int32)) == 0:
        tl.store(log_sums + results, float("-inf"), is_head)
    else:
        key_dims = tl.arange(0, BLOCK_KEY_DIM)[None, :]
        value_dims = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
        rows = (kv_head * capacity + positions)[:, None]
        q = tl.load(query + heads[:, None] * KEY_DIM + key_dims, is_head[:, None] & (key_dims < KEY_DIM), other=0.0)
        k = tl.load(keys + rows * KEY_DIM + key_dims, is_seen[:, None] & (key_dims < KEY_DIM), other=0.0)
        v = tl.load(values + rows * VALUE_DIM + value_dims, is_seen[:, None] & (value_dims < VALUE_DIM), other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        largest = tl.max(scores, 1)
        weights = tl.exp(scores - largest[:, None])
        total = tl.sum(weights, 1)
        partial = tl.dot(weights.to(v.dtype), v, input_precision="ieee") / total[:, None]
        is_stored = is_head[:, None] & (value_dims < VALUE_DIM)
        tl.store(partials + results[:, None] * VALUE_DIM + value_dims, partial, is_stored)
        tl.store(log_sums + results, largest + tl.log(total), is_head)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(  # type: ignore[no-untyped-def]
    partials,
    log_sums,
    sinks,  # [HEADS] or None: a logit that takes its share of the softmax and has no value
    out,  # [batch * HEADS, VALUE_DIM]
    num_splits,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_VALUE_DIM)
    if sinks is None:
        largest = tl.full((), -1e30, tl.float32)  # finite, so that empty splits give exp(-inf) and no NaN
        total = tl.full((), 0.0, tl.float32)
    else:
        largest = tl.maximum(tl.load(sinks + head % HEADS).to(tl.float32), -1e30)
        total = tl.full((), 1.0, tl.float32)
    result = tl.zeros((BLOCK_VALUE_DIM,), tl.float32)
    for first in range(0, num_splits, BLOCK_SPLITS):
        splits = first + tl.arange(0, BLOCK_SPLITS)
        rows = head * num_splits + splits
        log_sum = tl.load(log_sums + rows, splits < num_splits, other=float("-inf"))
        is_written = (log_sum != float("-inf"))[:, None] & (dims < VALUE_DIM)[None, :]
        partial = tl.load(partials + rows[:, None] * VALUE_DIM + dims[None, :], is_written, other=0.0)
        new_largest = tl.maximum(largest, tl.max(log_sum))
        weights = tl.exp(log_sum - new_largest)
        decay = tl.exp(largest - new_largest)
        result = result * decay + tl.sum(weights[:, None] * partial, 0)
        total = total * decay + tl.sum(weights)
        largest = new_largest
    tl.store(out + head * VALUE_DIM + dims, result / tl.where(total == 0, 1.0, total), dims < VALUE_DIM)


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None, scale: float) -> Tensor:
    """[batch, heads, 1, dim] over [batch, kv_heads, capacity, dim], under a boolean [batch, 1, 1, capacity]."""
    batch, heads, _, key_dim = query.shape
    _, kv_heads, capacity, value_dim = values.shape
    group = heads // kv_heads
    num_splits = triton.cdiv(capacity, BLOCK_KEYS)
    partials = query.new_empty((batch * heads, num_splits, value_dim), dtype=torch.float32)
    log_sums = query.new_empty((batch * heads, num_splits), dtype=torch.float32)
    out = query.new_empty((batch, 1, heads, value_dim))
    inputs = [tensor.contiguous() for tensor in (query, keys, values, mask.expand(batch, 1, 1, capacity))]
    blocks = [max(triton.next_power_of_2(size), MIN_DOT_SIZE) for size in (group, key_dim, value_dim)]
    sizes = kv_heads, group, key_dim, value_dim
    _attend_split[(batch * kv_heads * num_splits,)](
        *inputs, partials, log_sums, scale, capacity, num_splits, *sizes, *blocks, BLOCK_KEYS
    )
    _merge_splits[(batch * heads,)](
        partials, log_sums, sinks, out, num_splits, heads, value_dim, blocks[2], BLOCK_SPLITS
    )
    return out
