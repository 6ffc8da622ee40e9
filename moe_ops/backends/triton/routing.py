"""`route` in one launch. A program holds one token's scores as [groups, experts of a group]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...contract import Routing
from .. import reference
from ..alignment import dense
from .launch import launch

_LOWEST = tl.constexpr(-(2**31))  # below the rank of every float


def route(logits: Tensor, bias: Tensor | None, routing: Routing, weights: Tensor, ids: Tensor) -> None:
    if logits.dtype == torch.float64:
        return reference.route(logits, bias, routing, weights, ids)
    top_k, scoring, renormalize, num_groups, top_groups, scale = routing
    tokens, experts = logits.shape
    settings = top_k, scoring == "softmax", renormalize, num_groups, experts // num_groups, top_groups
    num_warps = 1 if experts <= 512 else 8  # one warp reduces without barriers
    launch(_route, tokens, logits.contiguous(), dense(bias), weights, ids, float(scale), *settings, num_warps=num_warps)


@triton.jit(do_not_specialize_on_alignment=["logits", "weights", "ids"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * (NUM_GROUPS * GROUP_SIZE)
    groups = tl.arange(0, triton.next_power_of_2(NUM_GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    experts = groups * GROUP_SIZE + members
    exists = (groups < NUM_GROUPS) & (members < GROUP_SIZE)

    keys = tl.where(exists, _finite(tl.load(logits + experts, exists)), float("-inf"))
    if SOFTMAX:
        largest = tl.max(keys)
        total = tl.sum(tl.exp(keys - largest))
    if bias is not None:  # without one, logits order experts as scores do, and still differ where scores saturate
        scores = tl.exp(keys - largest) / total if SOFTMAX else tl.sigmoid(keys)
        keys = tl.where(exists, _finite(scores + tl.load(bias + experts, exists).to(tl.float32)), float("-inf"))

    if TOP_GROUPS < NUM_GROUPS:
        of_groups = tl.max(keys, 1, keep_dims=True)
        if bias is not None and GROUP_SIZE > 1:
            best = tl.min(tl.where(keys == of_groups, members, GROUP_SIZE), 1, keep_dims=True)
            of_groups += tl.max(tl.where(members == best, float("-inf"), keys), 1, keep_dims=True)
        group_ranks = _rank(of_groups)
        for _ in range(TOP_GROUPS):
            group_ranks = tl.where(groups == _find_best(group_ranks, groups), _LOWEST, group_ranks)
        exists &= group_ranks == _LOWEST

    picks = tl.arange(0, triton.next_power_of_2(TOP_K))
    picked = tl.zeros_like(picks)
    ranks = tl.where(exists, _rank(keys), _LOWEST)
    for pick in range(TOP_K):
        expert = _find_best(ranks, experts)
        picked = tl.where(picks == pick, expert, picked)
        ranks = tl.where(experts == expert, _LOWEST, ranks)

    values = _finite(tl.load(logits + picked))
    if RENORMALIZE:  # from logarithms, so that scores that underflow keep their proportions
        if not SOFTMAX:
            values = tl.minimum(values, 0.0) - tl.log(1 + tl.exp(-tl.abs(values)))
        values = tl.where(picks < TOP_K, values, float("-inf"))
        values = tl.exp(values - tl.max(values))
        values /= tl.sum(values)
    else:
        values = tl.exp(values - largest) / total if SOFTMAX else tl.sigmoid(values)
    tl.store(weights + token * TOP_K + picks, values * scale, picks < TOP_K)
    tl.store(ids + token * TOP_K + picks, picked, picks < TOP_K)


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    values = values.to(tl.float32)
    return tl.where(values > -1e30, tl.minimum(values, 1e30), -1e30)  # a NaN compares false


@triton.jit
def _rank(keys: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with both zeros equal. A warp reduces integers in one instruction."""
    bits = keys.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _find_best(ranks: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The index of the highest rank. A tie goes to the lower index."""
    return tl.min(tl.where(ranks == tl.max(ranks), indices, 2**30))
