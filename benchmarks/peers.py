"""Other engines' kernels, as vLLM 0.35 drives them. A builder takes a layer and its weights, in our layout."""

import functools
import importlib.util
import os

import torch

from moe_ops.cli.bench import torch_grouped_mm
from moe_ops.cli.workload import Implementation, Layer
from moe_ops.functional import AnyWeight
from moe_ops.quant import QuantizedWeight
from moe_ops.quant.layout import unpack_codes

os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # keep the checkpoint's scales, as the other peers do

_open_contexts = []


@functools.cache
def _start_vllm() -> None:
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker.workspace import init_workspace_manager

    config = VllmConfig()
    for context in (set_current_vllm_config(config), set_forward_context(None, config)):
        context.__enter__()
        _open_contexts.append(context)
    init_workspace_manager(torch.device("cuda", 0))


def _moe_config(layer: Layer):
    _start_vllm()
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    return config.FusedMoEConfig(
        num_experts=layer.experts,
        experts_per_token=layer.top_k,
        hidden_dim=layer.hidden,
        intermediate_size=layer.intermediate,
        num_local_experts=layer.experts,
        num_logical_experts=layer.experts,
        activation=MoEActivation(layer.activation),
        device=torch.device("cuda", 0),
        in_dtype=torch.bfloat16,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
    )


def _modular(experts_class, moe, quant, w1: torch.Tensor, w2: torch.Tensor) -> Implementation:
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular

    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts_class(moe, quant))
    return lambda x, weights, ids: kernel.apply(x, w1, w2, weights, ids, moe.activation, moe.num_experts, None, False)


def _float_arguments(w1: AnyWeight, w2: AnyWeight):
    from vllm.model_executor.layers.fused_moe import config

    if isinstance(w1, torch.Tensor):
        return config.FUSED_MOE_UNQUANTIZED_CONFIG, w1, w2
    return config.fp8_w8a8_moe_quant_config(w1.scale, w2.scale, block_shape=[128, 128]), w1.values, w2.values


def vllm_triton(layer: Layer, w1: AnyWeight, w2: AnyWeight) -> Implementation:
    moe = _moe_config(layer)
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    return _modular(TritonExperts, moe, *_float_arguments(w1, w2))


def vllm_deep_gemm(layer: Layer, w1: QuantizedWeight, w2: QuantizedWeight) -> Implementation:
    moe = _moe_config(layer)
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts

    return _modular(DeepGemmExperts, moe, *_float_arguments(w1, w2))


def _codes(w: QuantizedWeight) -> torch.Tensor:
    return unpack_codes(w.values, w.columns)


def _zeros(w: QuantizedWeight) -> torch.Tensor:
    """[experts, rows, groups], as `_exponents` is."""
    return w.zp.mT.to(torch.uint8).contiguous()


def _exponents(w: QuantizedWeight) -> torch.Tensor:
    return (w.scale.mT + w.global_scale.log2().round()[..., None]).to(torch.uint8).contiguous()


def _nibbles(codes: torch.Tensor) -> torch.Tensor:
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def _awq(codes: torch.Tensor) -> torch.Tensor:
    """[experts, out, in] codes as AWQ stores them: [experts, in, out / 8] words."""
    columns = codes.mT.unflatten(-1, (-1, 4, 2)).transpose(-1, -2).flatten(-3)
    return _nibbles(columns).view(torch.int32)


def vllm_wna16(layer: Layer, w1: QuantizedWeight, w2: QuantizedWeight) -> Implementation:
    """The moe_wna16 CUDA kernel up to six tokens an expert, its Triton twin above."""
    _start_vllm()
    from vllm.model_executor.layers.fused_moe.config import int4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    zeros = [_nibbles(_zeros(w).mT).mT.contiguous() for w in (w1, w2)]
    quant = int4_w4a16_moe_quant_config(*(w.scale.mT.contiguous() for w in (w1, w2)), *zeros, block_shape=[0, 128])
    packed = [_nibbles(_codes(w)) for w in (w1, w2)]
    return lambda x, weights, ids: fused_experts(x, *packed, weights, ids, quant_config=quant)


def vllm_marlin(layer: Layer, w1: QuantizedWeight, w2: QuantizedWeight) -> Implementation:
    _start_vllm()
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
    from vllm.scalar_type import scalar_types

    def repack(w: QuantizedWeight):
        _, n, k = w.shape
        return (
            ops.awq_marlin_moe_repack(_awq(_codes(w)), k, n, 4),
            marlin.marlin_moe_permute_scales(w.scale.clone(), k, n, 128),
            marlin.moe_awq_to_marlin_zero_points(_awq(_zeros(w)), k // 128, n, 4),
        )

    (q1, s1, z1), (q2, s2, z2) = repack(w1), repack(w2)
    return lambda x, weights, ids: fused_marlin_moe(
        x, q1, q2, None, None, s1, s2, weights, ids, scalar_types.uint4.id, w1_zeros=z1, w2_zeros=z2
    )


def vllm_humming(layer: Layer, w1: QuantizedWeight, w2: QuantizedWeight) -> Implementation:
    module = torch.nn.Module()
    module.moe_config, module.params_dtype, module.layer_name = _moe_config(layer), torch.bfloat16, "experts"
    from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts
    from vllm.model_executor.layers.quantization.utils import humming

    kind = w1.record().format.kind
    for prefix, w in (("w13", w1), ("w2", w2)):
        if kind == "int4":
            stored = {"qweight": _awq(_codes(w)), "scales": w.scale.clone(), "qzeros": _awq(_zeros(w))}
        elif kind == "fp8":  # run weight-only
            stored = {"weight": w.values.clone(), "weight_scale_inv": w.scale.clone()}
        else:
            stored = {"weight": _nibbles(_codes(w)), "weight_scale": _exponents(w)}
        for name, tensor in stored.items():
            setattr(module, f"{prefix}_{name}", torch.nn.Parameter(tensor, requires_grad=False))
    configs = {
        "int4": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "mxfp4": {"quant_method": "mxfp4"},
    }
    humming.convert_to_humming_moe_kernel_format(module, configs[kind])
    quant = humming.get_humming_moe_quant_config(module)
    return _modular(HummingIndexedExperts, module.moe_config, quant, module.w13_weight, module.w2_weight)


def triton_kernels(layer: Layer, w1: QuantizedWeight, w2: QuantizedWeight) -> Implementation:
    """OpenAI's gpt-oss kernels, as vLLM drives them from expert ids."""
    moe = _moe_config(layer)
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import OAITritonExperts
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # isort: skip (vLLM provides it)

    (q1, flex1, s1), (q2, flex2, s2) = (_swizzle_mxfp4(_nibbles(_codes(w)), _exponents(w)) for w in (w1, w2))
    quant = mxfp4_w4a16_moe_quant_config(
        PrecisionConfig(weight_scale=s1, flex_ctx=FlexCtx(rhs_data=flex1)),
        PrecisionConfig(weight_scale=s2, flex_ctx=FlexCtx(rhs_data=flex2)),
    )
    return _modular(OAITritonExperts, moe, quant, q1, q2)


PEERS = {
    "bf16": [torch_grouped_mm, vllm_triton],
    "fp8": [vllm_triton, vllm_deep_gemm, vllm_humming],
    "int4": [vllm_wna16, vllm_marlin, vllm_humming],
    "mxfp4": [vllm_humming, triton_kernels],
}
SLOW_TO_COMPILE = ("torch_grouped_mm", "vllm_deep_gemm", "vllm_humming")


def importable(format: str) -> list[str]:
    """The peers that take a format and are installed."""
    needs = {torch_grouped_mm: [], vllm_humming: ["vllm", "humming"]}
    return [
        peer.__name__ for peer in PEERS.get(format, []) if all(map(importlib.util.find_spec, needs.get(peer, ["vllm"])))
    ]
