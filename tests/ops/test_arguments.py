"""A wrong argument raises an error that starts with its name, both when run and when traced."""

import pytest
import torch
from reference import FP8, FP16, Backend, make_case
from torch._subclasses import FakeTensorMode

import moe_ops
from moe_ops.contract import ops

CPU = Backend("auto", "cpu")


def integers(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


VALID = {
    "fused_experts": {
        "hidden_states": halves(5, 64),
        "w1": halves(4, 64, 64),
        "w2": halves(4, 64, 32),
        "topk_weights": torch.ones(5, 2),
        "topk_ids": integers(5, 2),
    },
    "route": {"logits": torch.zeros(5, 8), "top_k": 2},
    "sort_tokens": {"topk_ids": integers(5, 2), "num_experts": 4},
    "grouped_mm": {"x": halves(5, 64), "w": halves(4, 8, 64), "offsets": integers(5)},
    "combine": {"y": halves(10, 8), "places": integers(5, 2), "topk_weights": torch.ones(5, 2)},
}
IN_FP8 = {"w1": halves(4, 64, 64).to(FP8), "w1_format": "fp8", "w1_scale": torch.ones(4, 1, 64)}
WRONG = [
    ("fused_experts", "hidden_states", {"hidden_states": halves(1, 5, 64)}),
    ("fused_experts", "hidden_states", {"hidden_states": integers(5, 64)}),
    ("fused_experts", "w1", {"w1": halves(4, 64, 48)}),
    ("fused_experts", "w1", {"w1": halves(4, 63, 64)}),
    ("fused_experts", "w1", {"w1": halves(4, 64, 64).to(FP16)}),
    ("fused_experts", "w1", {"w1": halves(4, 64, 64).to(FP8)}),
    ("fused_experts", "w1", {"w1": halves(0, 64, 64)}),
    ("fused_experts", "w2", {"w2": halves(4, 32, 64)}),
    ("fused_experts", "w2", {"w2": halves(3, 64, 32)}),
    ("fused_experts", "w2", {"w2": halves(4, 64, 32).to("meta")}),
    ("fused_experts", "w2", {"activation": "relu2"}),
    ("fused_experts", "topk_ids", {"topk_ids": integers(4, 2)}),
    ("fused_experts", "topk_ids", {"topk_ids": torch.ones(5, 2), "topk_weights": integers(5, 2)}),
    ("fused_experts", "topk_ids", {"topk_ids": integers(5, 2).to("meta")}),
    ("fused_experts", "topk_weights", {"topk_weights": torch.ones(5, 3)}),
    ("fused_experts", "expert_map", {"expert_map": torch.ones(4)}),
    ("fused_experts", "global_num_experts", {"global_num_experts": 8}),
    ("fused_experts", "global_num_experts", {"global_num_experts": 4, "expert_map": integers(8)}),
    ("fused_experts", "w1_bias", {"w1_bias": halves(4, 32)}),
    ("fused_experts", "w2_bias", {"w2_bias": integers(4, 64)}),
    ("fused_experts", "activation", {"activation": "swish"}),
    ("fused_experts", "interleaved", {"activation": "relu2", "interleaved": True}),
    ("fused_experts", "backend", {"backend": "cuda"}),
    ("fused_experts", "chunk_size", {"chunk_size": 0}),
    ("fused_experts", "out_dtype", {"out_dtype": FP16}),
    ("fused_experts", "w1_format", {"w1_format": "int3"}),
    ("fused_experts", "w1_scale", {"w1_scale": torch.ones(4, 1, 64)}),
    ("fused_experts", "w1_scale", {**IN_FP8, "w1_scale": None}),
    ("fused_experts", "w1_scale", {**IN_FP8, "w1_scale": torch.ones(4)}),
    ("fused_experts", "w1_zp", {**IN_FP8, "w1_zp": integers(4, 1, 64, dtype=torch.int8)}),
    ("fused_experts", "a1_scale", {**IN_FP8, "w1_format": "fp8-static"}),
    ("fused_experts", "swiglu_limit", {"activation": "swigluoai", "swiglu_limit": -1.0}),
    ("route", "logits", {"logits": torch.zeros(8)}),
    ("route", "logits", {"logits": torch.zeros(1, 4097)}),
    ("route", "top_k", {"top_k": 0}),
    ("route", "top_k", {"top_k": 9}),
    ("route", "top_k", {"top_k": 3, "num_groups": 4}),
    ("route", "bias", {"bias": torch.zeros(7)}),
    ("route", "scoring", {"scoring": "tanh"}),
    ("route", "num_groups", {"num_groups": 3}),
    ("route", "top_groups", {"top_groups": 2}),
    ("sort_tokens", "topk_ids", {"topk_ids": integers(10)}),
    ("sort_tokens", "num_experts", {"num_experts": 0}),
    ("grouped_mm", "w", {"w": halves(4, 64, 8)}),
    ("grouped_mm", "offsets", {"offsets": integers(4)}),
    ("grouped_mm", "order", {"order": integers(9), "top_k": 2}),
    ("grouped_mm", "top_k", {"top_k": 2}),
    ("combine", "places", {"places": integers(5, 2, dtype=torch.int64)}),
    ("combine", "topk_weights", {"topk_weights": torch.ones(5)}),
]


@pytest.mark.parametrize(("op", "name", "changes"), WRONG, ids=[f"{op}-{name}" for op, name, _ in WRONG])
def test_the_error_names_the_argument(op, name, changes):
    operator = getattr(ops, op).default
    operator(**VALID[op])  # a call that passed must not excuse one that resembles it
    arguments = VALID[op] | changes
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        operator(**arguments)
    with FakeTensorMode() as mode, pytest.raises(ValueError, match=rf"^{name}\b"):
        operator(**{key: mode.from_tensor(v) if torch.is_tensor(v) else v for key, v in arguments.items()})


@pytest.mark.parametrize("out", [halves(4, 64), torch.zeros(5, 64)])
def test_wrong_out(out):
    with pytest.raises(ValueError, match=r"^out\b"):
        make_case(CPU).run(out=out)


def test_a_weight_of_another_type():
    with pytest.raises(TypeError, match=r"^w2 .* list"):
        make_case(CPU).replace(w2=[]).run()


def test_a_scale_beside_a_quantised_weight():
    with pytest.raises(ValueError, match=r"^w1_scale"):
        make_case(CPU, "fp8").run(w1_scale=torch.ones(4, 1, 64))


def test_an_unknown_option():
    with pytest.raises((RuntimeError, TypeError), match="use_fp8_w8a8"):
        make_case(CPU).run(use_fp8_w8a8=True)


@pytest.mark.parametrize("name", ["streaming", "ampere", "hopper"])
def test_cuda_kernels_decline_cpu_tensors(name):
    with pytest.raises(ValueError, match="declines"):
        make_case(Backend(name, "cpu")).run()


@pytest.mark.gpu
def test_ids_left_on_the_cpu():
    case = make_case(Backend("auto", "cuda"))
    with pytest.raises(ValueError, match=r"^topk_ids must be on cuda"):
        case.replace(ids=case.ids.cpu()).run()


def test_explain_checks_as_the_call_would():
    with pytest.raises(ValueError, match=r"^activation"):
        moe_ops.explain(*make_case(CPU).arguments, activation="swish")
