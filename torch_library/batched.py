"""`batched_experts`: the experts' MLPs on rows that a dispatcher has already grouped by expert.

out[e, i] = w2[e] @ activation(w1[e] @ x[e, i]) for i < expert_num_tokens[e], and 0 for the other rows.

It is `fused_experts` with one slot for each row, and takes its kernels, fake, gradients and other checks from there.
"""

from typing import Any

import torch
from torch import Tensor

from .checks import FLOATS, INDICES, check_optional, check_tensor
from .experts import ARGUMENTS
from .registry import compose, ops

# The arguments of `fused_experts` that mean nothing here. Scratch memory is about the input's size, with no chunks.
_LEFT_OUT = (
    "topk_weights",
    "topk_ids",
    "expert_map",
    "apply_router_weight_on_input",
    "global_num_experts",
    "chunk_size",
)
_SHARED = [text for text in ARGUMENTS.split(",")[2:] if not any(name in text for name in _LEFT_OUT)]
_TENSORS = [text.split()[1].partition("=")[0] for text in _SHARED if "Tensor" in text]


def _batched_experts(x: Tensor, w1: Tensor, w2: Tensor, counts: Tensor, *tensors: Any, **options: Any) -> Tensor:
    options.update(zip(_TENSORS, tensors, strict=False))
    scale, expected = options.get("hidden_states_scale"), options.pop("expected_tokens", 0)
    if expected < 0:
        raise ValueError(f"expected_tokens must be positive, or 0 for the capacity, but is {expected}")
    dtypes = FLOATS if scale is None else (torch.float8_e4m3fn, torch.int8)
    check_tensor("hidden_states", x, (*w1.shape[:1], "capacity", "hidden"), dtypes, x.device)
    check_tensor("expert_num_tokens", counts, x.shape[:1], INDICES, x.device)
    check_optional("hidden_states_scale", scale, (*x.shape[:2], "groups"), (torch.float32,), x.device)
    if scale is not None:
        options["hidden_states_scale"] = scale.flatten(0, 1)

    experts, capacity, _ = x.shape
    # Back ends size their tiles for slots / global experts. Experts that are elsewhere make that the expected count.
    known = experts * torch.sym_max(capacity // expected, 1) if expected else experts
    steps = torch.arange(known + capacity, dtype=torch.int32, device=x.device)
    ids = steps[:experts, None].where(steps[:capacity] < counts[:, None], -1).view(-1, 1)
    weights = torch.ones_like(ids, dtype=torch.float32)
    options.update(expert_map=steps[:known], chunk_size=2**31 - 1)
    return ops.fused_experts.default(x.flatten(0, 1), w1, w2, weights, ids, **options).view(x.shape)


_OPTIONAL = ",".join(_SHARED).replace("*,", "*, SymInt expected_tokens=0,")
compose(
    f"batched_experts(Tensor hidden_states, Tensor w1, Tensor w2, Tensor expert_num_tokens,{_OPTIONAL}) -> Tensor",
    _batched_experts,
)
