"""What a plan needs to run: dense inputs, a workspace, and the device's stream."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...contract import ExpertsCall, GemmCall, MoeCall
from ..alignment import dense, is_dense

Plan = Callable[..., None]
Converter = Callable[[Any], Any]
Record = TypeVar("Record", ExpertsCall, GemmCall, MoeCall)


def bind(plan: Any, device: int, make_readable: Converter | None) -> Plan:
    """Gives run(call, out, extra), where `extra` takes the pre-activations of experts, or a layer's logits or gates."""
    launch = plan.run
    workspace_bytes = plan.workspace_bytes
    current_device = torch._C._cuda_getDevice
    current_stream = torch._C._cuda_getCurrentRawStream
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc  # a tensor would take 3 us more
    release = torch._C._cuda_cudaCachingAllocator_raw_delete

    def run(call: Any, out: Tensor, extra: Tensor | None = None) -> None:
        if current_device() != device:
            with torch.cuda.device(device):
                return run(call, out, extra)
        if not is_dense(out):
            dense_out = out.new_empty(out.shape)
            run(call, dense_out, extra)
            out.copy_(dense_out)
            return
        if make_readable:
            call = make_readable(call)
        stream = current_stream(device)
        if not workspace_bytes:
            return launch(call, out, extra, 0, stream)
        workspace = allocate(workspace_bytes, stream)
        try:
            launch(call, out, extra, workspace, stream)
        finally:
            release(workspace)

    return run


# Each of these gives the call itself if the kernels can read it, and otherwise one with copies of what they cannot.


def readable_experts(call: ExpertsCall) -> ExpertsCall:
    x = dense(call.hidden_states)
    if call.batches is not None:
        counts = call.batches.counts.contiguous()
        batches = call.batches if counts is call.batches.counts else call.batches._replace(counts=counts)
        return _replace(call, hidden_states=x, batches=batches)
    weights = call.topk_weights.float() if call.topk_weights.dtype == torch.float64 else call.topk_weights
    expert_map = call.expert_map
    if expert_map is not None and expert_map.dtype != torch.int32:
        expert_map = expert_map.clamp(-1, call.num_experts).int()
    return _replace(
        call,
        hidden_states=x,
        topk_weights=weights.contiguous(),
        topk_ids=call.topk_ids.contiguous(),
        expert_map=_contiguous(expert_map),
    )


def readable_gemm(call: GemmCall) -> GemmCall:
    return _replace(call, x=dense(call.x), offsets=_contiguous(call.offsets), order=_contiguous(call.order))


def readable_moe(call: MoeCall) -> MoeCall:
    return _replace(
        call,
        experts=readable_experts(call.experts),
        router=dense(call.router),
        router_bias=_contiguous(call.router_bias),
        selection_bias=_contiguous(call.selection_bias),
        shared_gate=dense(call.shared_gate),
    )


def _replace(record: Record, **fields: Any) -> Record:
    changed = {name: value for name, value in fields.items() if value is not getattr(record, name)}
    return record._replace(**changed) if changed else record


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
