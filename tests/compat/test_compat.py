"""The calls that TGI and vLLM make, against the oracle. `marlin.safetensors` was packed by vLLM 0.35.0's utilities."""

import enum
import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from reference import BF16, FP16, FP32, Backend, assert_rows_close, assert_same_bits, capture, make_case
from safetensors.torch import load_file

import moe_ops
from moe_ops import compat
from moe_ops.compat import vllm, wna16
from moe_ops.quant.layout import unpack_codes

AWQ_ORDER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
EMPTY = torch.empty(4, 0, dtype=torch.int32)


def case_on(device, format="dense", dtype=BF16, **options):
    case = make_case(Backend("auto", device), format, dtype, **{"hidden": 128, "intermediate": 128, **options})
    return case.replace(may_decline=True)


def config(clamp_limit=None, alpha=1.0, beta=0.0):
    return SimpleNamespace(clamp_limit=clamp_limit, alpha=alpha, beta=beta)


def pack(fields, bits, order=None, width=32):
    """Each few fields along the last axis as a word, the first of them in its low bits."""
    runs = fields.long().unflatten(-1, (-1, width // bits))[..., order or slice(None)]
    words = (runs << torch.arange(0, width, bits, device=fields.device)).sum(-1)
    return words.to(torch.int32 if width == 32 else torch.uint8)


def unsigned(weight):
    """An integer weight's bits, its codes [E, N, K], and its zero points [E, groups, N] if it has any."""
    if weight.format.startswith("int4"):
        return 4, unpack_codes(weight.values, weight.columns), weight.zp
    return 8, weight.values.int() + 128, None if weight.zp is None else weight.zp.int() + 128


def as_wna16(case):
    arguments = {}
    for name, weight in (("w1", case.w1), ("w2", case.w2)):
        bits, codes, zeros = unsigned(weight)
        arguments |= {name: pack(codes, bits, width=8), f"{name}_scale": weight.scale.mT.contiguous()}
        arguments[f"{name}_zp"] = None if zeros is None else pack(zeros, bits, width=8).mT.contiguous()
    flag = "use_int4_w4a16" if bits == 4 else "use_int8_w8a16"
    return {**arguments, flag: True, "topk_weights": case.weights, "topk_ids": case.ids}


def as_marlin(case):
    """From AWQ's layout if there are zero points, and else from GPTQ's. What is absent is empty, as in TGI."""
    arguments = {"topk_weights": case.weights, "topk_ids": case.ids}
    for index, weight in ((1, case.w1), (2, case.w2)):
        (bits, codes, zeros), (experts, rows, columns), groups = unsigned(weight), weight.shape, weight.scale.shape[1]
        perm = g_idx = EMPTY
        if weight.perm is not None:
            perm = weight.perm[:, 0]
            codes = codes.gather(2, perm.argsort()[:, None].expand_as(codes))
            g_idx = (torch.arange(columns, device=codes.device) * groups // columns).int().expand(experts, -1)
        if zeros is None:
            words = compat.gptq_marlin_moe_repack(pack(codes, bits).mT, perm, columns, rows, bits)
        else:
            words = vllm.awq_marlin_moe_repack(pack(codes.mT, bits, AWQ_ORDER[bits]), columns, rows, bits)
            zeros = vllm.moe_awq_to_marlin_zero_points(pack(zeros, bits, AWQ_ORDER[bits]), groups, rows, bits)
        scale = vllm.marlin_moe_permute_scales(weight.scale, columns, rows, columns // groups)
        arguments |= {f"w{index}": words, f"w{index}_scale": scale, f"w{index}_zeros": zeros}
        arguments |= {f"g_idx{index}": g_idx, f"sort_indices{index}": perm}
    return arguments


def test_routers(device):
    x, logits = torch.empty(6, 8, device=device), torch.randn(6, 16, generator=torch.manual_seed(0)).to(device)
    best, ids = logits.softmax(1).topk(3)
    torch.testing.assert_close(compat.fused_topk(x, logits, 3, False), (best, ids.int()))
    weights, wide_ids, slots = vllm.fused_topk(x, logits, 3, True, indices_type=torch.int64)
    torch.testing.assert_close((weights, wide_ids), (best / best.sum(1, keepdim=True), ids))
    assert slots[:2].tolist() == [[0, 6, 12], [1, 7, 13]]

    bias = logits[0] / 4
    weights, ids = moe_ops.route(logits, 3, bias, "sigmoid", num_groups=4, top_groups=2)
    assert_same_bits(compat.grouped_topk(x, logits, 3, True, 4, 2, "sigmoid", bias), (weights, ids))
    options = {"routed_scaling_factor": 2.5, "e_score_correction_bias": bias, "is_padding": logits[:, 0] > 0}
    got, is_real = vllm.grouped_topk(x, logits, 3, True, 4, 2, "sigmoid", **options), logits[:, :1] <= 0
    torch.testing.assert_close(got, (2.5 * weights * is_real, ids.where(is_real, -1)))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("routing", ["plain", "grouped", "custom"])
def test_fused_moe(device, routing, inplace):
    case = case_on(device)
    logits, x = case.x[:, :4].clone(), case.x.clone()
    options, (weights, ids) = {
        "plain": ({}, moe_ops.route(logits, 2)),
        "grouped": (
            {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1, "scoring_func": None},
            moe_ops.route(logits, 2, num_groups=2),
        ),
        "custom": ({"custom_routing_function": lambda *_: (case.weights, case.ids)}, (case.weights, case.ids)),
    }[routing]
    out = compat.fused_moe(x, case.w1, case.w2, logits, 2, renormalize=True, inplace=inplace, **options)
    case.replace(weights=weights, ids=ids).check(out)
    assert (out is x) == inplace
    assert_same_bits(x, out if inplace else case.x)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8-tensor", {"use_fp8_w8a8": True}),
        ("fp8-token", {"use_fp8_w8a8": True, "per_channel_quant": True}),
        ("fp8-static", {"use_fp8_w8a8": True}),
        ("fp8-b128x128-group", {"use_fp8_w8a8": True, "block_shape": [128, 128]}),
        ("int8-token", {"use_int8_w8a8": True, "per_channel_quant": True}),
        ("int8", {"use_int8_w8a16": True}),
    ],
)
def test_flags_for_8_bit_weights(device, format, options):
    case = case_on(device, format)
    for index, weight in ((1, case.w1), (2, case.w2)):
        scale = weight.scale if "block_shape" in options else weight.scale.mT
        options = {**options, f"w{index}_scale": scale, f"a{index}_scale": weight.input_scale}
    arguments = case.x, case.w1.values, case.w2.values, case.weights, case.ids
    assert_same_bits(compat.fused_experts(*arguments, **options), case.check())


def test_one_scale_for_an_expert_or_for_each_of_gate_and_up():
    case = case_on("cpu", "fp8-tensor")
    halves, whole = case.w1.scale[:, 0, :2].clone(), case.w2.scale[:, 0, 0].clone()
    case.w1.scale[:, 0, :128], case.w1.scale[:, 0, 128:] = halves[:, :1], halves[:, 1:]
    case.w2.scale[:] = whole[:, None, None]
    arguments = case.x, case.w1.values, case.w2.values, case.weights, case.ids
    for function in (compat.fused_experts, torch.compile(compat.fused_experts, fullgraph=True, backend="aot_eager")):
        assert_same_bits(function(*arguments, use_fp8_w8a8=True, w1_scale=halves, w2_scale=whole), case.run())


@pytest.mark.parametrize("format", ["int4-g32+zp", "int4-g64", "int4+zp", "int8-g32+zp", "int8-g128"])
def test_the_wna16_layout(device, format):
    case = case_on(device, format)
    block_shape = [0, 128 // case.w1.scale.shape[1]]
    case.check(compat.fused_experts(case.x, **as_wna16(case), block_shape=block_shape))


def test_a_quant_config_and_the_other_options_of_vllm(device):
    expert_map = torch.tensor([2, -1, 0, 1], device=device)
    options = {"apply_router_weight_on_input": True, "expert_map": expert_map, "global_num_experts": 4}
    case = case_on(device, "int4-g32+zp", bias=True, activation="swigluoai", **options)
    arguments = as_wna16(case)
    tensors = [arguments.pop(name) for name in ("w1", "w2", "topk_weights", "topk_ids")]
    config = SimpleNamespace(**arguments, w1_bias=case.options["w1_bias"], w2_bias=case.options["w2_bias"])
    config.use_fp8_w8a8 = config.use_int8_w8a8 = config.use_int8_w8a16 = config.per_act_token_quant = False
    config.a1_scale = config.a2_scale = config.block_shape = None
    activation = enum.Enum("MoEActivation", {"SWIGLUOAI": "swigluoai"}).SWIGLUOAI
    case.check(vllm.fused_experts(case.x, *tensors, activation=activation, quant_config=config, **options))

    case = case_on(device, activation="relu2")
    case.check(vllm.fused_experts(*case.arguments, activation="relu2_no_mul"))


@pytest.mark.parametrize("bits", [4, 8])
def test_repacking_gives_what_vllm_gives(bits):
    stored = load_file(Path(__file__).with_name("marlin.safetensors"))
    codes, zeros, scales = stored[f"codes{bits}"], stored[f"zeros{bits}"], stored["scales"]
    for name, got in (
        (f"codes{bits}", vllm.gptq_marlin_moe_repack(pack(codes.mT, bits).mT, 32, 128, bits)),
        (f"codes{bits}", compat.awq_marlin_moe_repack(pack(codes, bits, AWQ_ORDER[bits]), EMPTY, 32, 128, bits)),
        (f"zeros{bits}", vllm.moe_awq_to_marlin_zero_points(pack(zeros, bits, AWQ_ORDER[bits]), 2, 128, bits)),
        ("scales", vllm.marlin_moe_permute_scales(scales, 32, 128, 16)),
        ("row_scales", vllm.marlin_moe_permute_scales(scales[:, :1], 32, 128, -1)),
        ("bias", vllm.marlin_permute_bias(scales[:, 0])),
    ):
        assert_same_bits(got, stored[f"marlin_{name}"])


@pytest.mark.parametrize(
    "format", ["int4-g32", "int4-g64+zp", "int4", "int4+zp", "int4-g32+perm", "int8-g32+zp", "int8", "int8-g64+perm"]
)
def test_fused_marlin_moe_of_tgi(device, format):
    case = case_on(device, format, FP16, activation="relu2")  # a w1 with one order for all of its rows
    w1 = case_on(device, format, FP16, activation="relu2", intermediate=256, seed=1)
    case = case.replace(w1=w1.w1, real=(w1.real[0], case.real[1]), activation="silu")
    bits = int(format[3])
    case.check(compat.fused_marlin_moe(case.x, gating_output=None, num_bits=bits, is_k_full=True, **as_marlin(case)))


def test_fused_marlin_moe_of_vllm(device):
    case = case_on(device, "int4-g32+zp", bias=True, activation="gelu")
    biases = {f"bias{index}": vllm.marlin_permute_bias(case.options[f"w{index}_bias"]) for index in (1, 2)}
    uint4, output = 1125899906843648, torch.empty_like(case.x)  # vLLM's scalar_types.uint4.id
    options = {"quant_type_id": uint4, "activation": "gelu", "output": output, "global_scale1": None}
    assert case.check(vllm.fused_marlin_moe(case.x, **as_marlin(case), **biases, **options)) is output


@pytest.mark.parametrize("tokens", [0, 1, 23])
@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize("expert_map", [None, [-1, 1, -1, 0, 2]])
def test_moe_align_block_size(device, tokens, expert_map, ignore):
    ids = torch.randint(-1, 5, (tokens, 3), generator=torch.manual_seed(0))
    local, picks, slots, blocks = expert_map or list(range(5)), ids.flatten().tolist(), [], []
    for expert in sorted((id for id in range(5) if local[id] >= 0), key=local.__getitem__) if ignore else range(5):
        own = [slot for slot, pick in enumerate(picks) if pick == expert]
        slots += own + [len(picks)] * (-len(own) % 4)
        blocks += [local[expert]] * -(-len(own) // 4)
    mapping = expert_map and torch.tensor(expert_map, device=device)
    got = compat.moe_align_block_size(ids.to(device), 4, 5, mapping, True, ignore)
    spare = len(got[0]) - len(slots)
    expected = [slots + [len(picks)] * spare, blocks + [-1] * (spare // 4), [len(slots)]]
    assert [tensor.tolist() for tensor in got] == expected
    assert {tensor.dtype for tensor in got} == {torch.int32}
    assert len(got[0]) == {0: 0, 1: 12, 23: 84}[tokens]  # vLLM's sizes, by which callers size their grids
    if ignore:
        scatter = compat.moe_align_block_size(ids.to(device), 4, 5, mapping, True, True, True)[3]
        assert scatter.tolist() == [[slot if slot in slots else -1] for slot in range(len(picks))]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", ["wna16", "marlin", "fp8"])
def test_a_call_sees_reloaded_weights(device, layout, mode):
    """Writes through `.data`, in inference mode or by a collective leave no trace in a tensor's version."""

    def arguments_of(seed):
        case = case_on(device, "fp8-tensor" if layout == "fp8" else "int4-g32+zp", seed=seed)
        if layout == "wna16":
            return as_wna16(case)
        if layout == "marlin":
            return as_marlin(case) | {"gating_output": None, "num_bits": 4}
        scales = {"w1_scale": case.w1.scale[:, 0, 0].clone(), "w2_scale": case.w2.scale[:, 0, 0].clone()}
        routing = {"topk_weights": case.weights, "topk_ids": case.ids}
        return {"w1": case.w1.values, "w2": case.w2.values, "use_fp8_w8a8": True, **scales, **routing}

    run = functools.partial(compat.fused_marlin_moe if layout == "marlin" else compat.fused_experts, case_on(device).x)
    with mode():
        live, new = arguments_of(0), arguments_of(1)
        run(**live)
        for name, tensor in live.items():
            if isinstance(tensor, torch.Tensor):
                tensor.data.copy_(new[name])
        assert_same_bits(run(**live), run(**new))


@pytest.mark.parametrize("tokens", [3, 9])
@pytest.mark.parametrize("format", ["int4-g32+zp", "int4", "int4-g16+zp", "int8-g32+zp"])
def test_only_the_used_experts_are_converted(device, format, tokens, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(wna16, "has_kernel", lambda w, bits: True)  # interpreted
    expert_map = torch.tensor([7, -1, 0, 1, 2, 3, 6, 5, 4, -1], device=device)
    case = case_on(device, format, experts=8, tokens=tokens, hidden=192, intermediate=64, expert_map=expert_map)
    case.ids[:3] = torch.tensor([[8, 0], [0, 1], [-1, 10]])
    case.check(compat.fused_experts(case.x, **as_wna16(case), expert_map=expert_map))

    type_id = vllm.scalar_type_id(int(format[3]), "zp" in format)
    options = {"bias1": None, "bias2": None, "quant_type_id": type_id, "expert_map": expert_map}
    case.check(vllm.fused_marlin_moe(case.x, **as_marlin(case), **options))


@pytest.mark.parametrize("block_shape", [None, [48, 96]])
@pytest.mark.parametrize("is_static", [False, True])
def test_int8_with_block_or_static_scales(device, block_shape, is_static):
    case, options, real = case_on(device, "int8-token"), {}, []
    height, width = block_shape or (256, 128)
    for index, weight in ((1, case.w1), (2, case.w2)):
        scale = weight.scale.mT[:, ::height] * torch.arange(1, 3 if block_shape else 2, device=device)
        spread = scale.repeat_interleave(height, 1).repeat_interleave(width, 2)
        real.append(weight.values * spread[:, : weight.shape[1], : weight.shape[2]].double())
        options |= {f"w{index}_scale": scale, f"a{index}_scale": scale.new_tensor(0.05) if is_static else None}
    arguments = case.x, case.w1.values, case.w2.values, case.weights, case.ids
    case.replace(real=real).check(
        vllm.fused_experts(*arguments, use_int8_w8a8=True, block_shape=block_shape, **options)
    )


def test_scales_of_gate_and_up_follow_interleaved_rows():
    case = case_on("cpu", "fp8-tensor", activation="swigluoai")
    halves = case.w1.scale[:, 0, :2] * torch.tensor([1, 2])
    case.w1.scale[:, 0] = halves.repeat(1, 128)
    arguments = case.x, case.w1.values, case.w2.values, case.weights, case.ids
    options = {"w1_scale": halves, "w2_scale": case.w2.scale.mT, "activation": "swigluoai"}
    assert_same_bits(compat.fused_experts(*arguments, use_fp8_w8a8=True, **options), case.run())


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("given", [["activation_func"], ["moe_sum"], ["activation_func", "moe_sum"]])
def test_a_marlin_callers_own_functions(device, given, on_input):
    options = {"expert_map": torch.tensor([2, -1, 0, 1], device=device), "apply_router_weight_on_input": on_input}
    case = case_on(device, "int4-g32", bias=True, activation="gelu", **options)
    signs = 1 - 2 * (torch.arange(case.ids.numel(), device=device) % 3 == 0)[:, None]  # tell the pairs' order

    def activation_func(activation, out, gate_up, topk_ids, expert_map):
        gate, up = gate_up.float().chunk(2, 1)
        out.copy_(torch.nn.functional.gelu(gate) * up * signs)

    def moe_sum(pairs, out, topk_ids, expert_map):
        out.copy_(pairs[:, 0] - pairs[:, 1])

    options |= {name: {"activation_func": activation_func, "moe_sum": moe_sum}[name] for name in given}
    options |= {"bias1": vllm.marlin_permute_bias(case.options["w1_bias"]), "bias2": None}
    options |= {"activation": "own" if "activation_func" in given else "gelu"}
    got = vllm.fused_marlin_moe(case.x, **as_marlin(case), quant_type_id=vllm.scalar_type_id(4, False), **options)

    kept = {name: value for name, value in case.options.items() if name != "w2_bias"}
    rows = case.x.repeat_interleave(2, 0), case.w1, case.w2, case.weights.view(-1, 1), case.ids.view(-1, 1)
    pairs = moe_ops.fused_experts(*rows, **kept).float() * (signs if "activation_func" in given else 1)
    assert_rows_close(got, pairs[::2] + pairs[1::2] * (-1 if "moe_sum" in given else 1), 0.04)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"activation_config": config()}, {}),
        ({"activation_config": config(0.5)}, {"activation": "swiglu_clamped", "swiglu_limit": 0.5}),
        (
            {"activation": "swigluoai_uninterleave", "activation_config": config(0.5, 1.3, 1.0)},
            {"activation": "swigluoai", "interleaved": False, "swiglu_limit": 0.5, "swiglu_alpha": 1.3},
        ),
        ({"mul_topk_weights_in_gemm2": False}, {}),
    ],
)
def test_a_marlin_callers_configuration(given, wanted):
    case = case_on("cpu", "int4-g32")
    options = {"bias1": None, "bias2": None, "quant_type_id": vllm.scalar_type_id(4, False)}
    weights = case.weights if given.get("mul_topk_weights_in_gemm2", True) else torch.ones_like(case.weights)
    expected = moe_ops.fused_experts(case.x, case.w1, case.w2, weights, case.ids, **wanted)
    assert_same_bits(vllm.fused_marlin_moe(case.x, **as_marlin(case), **options, **given), expected)


def test_compiling(device):
    case = case_on(device, "int4-g32+zp")
    arguments = as_wna16(case)
    case.check(torch.compile(compat.fused_experts, fullgraph=True, backend="aot_eager")(case.x, **arguments))

    torch.compiler.reset()
    w1, w2 = (compat.from_wna16(*(arguments[name + end] for end in ("", "_scale", "_zp"))) for name in ("w1", "w2"))
    compiled, x = torch.compile(compat.fused_moe, fullgraph=True, backend="aot_eager"), case.x.clone()
    compiled(x, w1, w2, case.x[:, :4], 2, True, inplace=True)
    assert_same_bits(x, compat.fused_moe(case.x, w1, w2, case.x[:, :4], 2, True))


@pytest.mark.gpu
def test_a_replay_follows_reloaded_weights():
    case, other = case_on("cuda", "int4-g32+zp"), case_on("cuda", "int4-g32+zp", seed=1)
    arguments = as_wna16(case)
    graph, out = capture(lambda: compat.fused_experts(case.x, **arguments))
    for name in ("w2", "w2_scale", "w2_zp"):
        arguments[name].copy_(as_wna16(other)[name])
    graph.replay()
    case.replace(real=(case.real[0], other.real[1])).check(out)

    case = case_on("cuda", "int4-g32+perm", activation="relu2")
    options = {"bias1": None, "bias2": None, "quant_type_id": vllm.scalar_type_id(4, False), **as_marlin(case)}
    graph, out = capture(lambda: vllm.fused_marlin_moe(case.x, **options, activation="relu2_no_mul"))
    graph.replay()
    case.check(out)


def test_what_cannot_be_honoured_is_named():
    dense, int4 = case_on("cpu", dtype=FP32), case_on("cpu", "int4-g32")
    scale, logits = torch.ones(4), dense.x[:, :4]
    for options, complaint in (
        ({"override_config": {"BLOCK_SIZE_M": 16}}, "override_config cannot be honoured"),
        ({"use_mxfp4_w4a4": True}, "use_mxfp4_w4a4 cannot be honoured"),
        ({"w1_scale": scale}, "w1_scale cannot be honoured without"),
        ({"use_fp8_w8a8": True}, "use_fp8_w8a8 needs w1_scale"),
        ({"use_fp8_w8a8": True, "use_int8_w8a16": True}, "cannot be set together"),
        ({"use_fp8_w8a8": True, "w1_scale": torch.ones(4, 2, 3)}, "needs a block_shape"),
        ({"use_fp8_w8a8": True, "w1_scale": scale, "w1_zp": scale}, "w1_zp cannot be honoured"),
        ({"activation": "relu2"}, "activation must be one of"),  # which is gated in vLLM
        ({"quant_config": SimpleNamespace(gemm1_alpha=1.0)}, "gemm1_alpha cannot be honoured"),
        ({"quant_config": SimpleNamespace(), "w1_scale": scale}, "beside quant_config"),
        ({"use_grouped_topk": True}, "needs num_expert_group"),
        ({"expert_map": torch.arange(8)}, "must score 8 experts"),
    ):
        with pytest.raises(ValueError, match=complaint):
            compat.fused_moe(dense.x, dense.w1, dense.w2, logits, 2, True, **options)
    with pytest.raises(ValueError, match=r"make it \[0, 32\]"):
        compat.fused_experts(int4.x, **as_wna16(int4), block_shape=[0, 64])
    with pytest.raises(ValueError, match="return_scatter_idx needs ignore_invalid_experts"):
        compat.moe_align_block_size(dense.ids, 4, 4, torch.arange(4), return_scatter_idx=True)

    marlin = {**as_marlin(int4), "bias1": None, "bias2": None, "quant_type_id": vllm.scalar_type_id(4, False)}
    order = torch.arange(128).expand(4, -1)
    for options, complaint in (
        ({"quant_type_id": 7}, "quant_type_id must be"),
        ({"quant_type_id": vllm.scalar_type_id(4, True)}, "w1_zeros must be given"),
        ({"global_scale1": scale}, "global_scale1 cannot be honoured"),
        ({"activation": "swigluoai_uninterleave", "activation_config": config(2.0, 1.5, 0.5)}, "activation_config"),
        ({"g_idx2": order // 32}, "must be given together"),
        ({"g_idx2": order // 40, "sort_indices2": order}, "A shard of an act-order layer"),
        ({"w2_scale": marlin["w1_scale"]}, "w2_scale must have shape"),
    ):
        with pytest.raises(ValueError, match=complaint):
            vllm.fused_marlin_moe(int4.x, **{**marlin, **options})
