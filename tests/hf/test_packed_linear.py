"""Packed weights inside a transformers model: what PEFT and other code that expects parameters get from them."""

import copy
import gc
import weakref

import pytest
import tiny
import torch
from torch import nn

import moe_ops
from moe_ops import hf
from moe_ops.hf.linear import PackedLinear

peft = pytest.importorskip("peft")
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture
def models(tmp_path):
    """With packed experts and attention, and with the same values dense."""
    dense = tiny.qwen3()
    dense.save_pretrained(tmp_path / "base")
    packed = hf.from_pretrained(tmp_path / "base", quantize="int8-g32")
    for ours, theirs in zip(packed.model.layers, dense.model.layers, strict=True):
        for name in ("q_proj", "o_proj"):
            linear = getattr(theirs.self_attn, name)
            weight = moe_ops.quantize(linear.weight[None], "int4-g32")
            linear.weight.data = weight.dequantize()[0]
            setattr(ours.self_attn, name, PackedLinear(weight))
    return hf.prepare(packed), tiny.rounded(dense, "int8-g32")


def adapt(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_lora_trains_and_merges(options, safe_merge, models):
    ours, theirs = (adapt(model, target_modules=["q_proj", "o_proj"], **options) for model in models)
    for model in (ours, theirs):
        tiny.train(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05), 2)
    wanted = tiny.logits(theirs)
    tiny.assert_same(tiny.logits(ours), wanted, 1e-3)
    assert options or isinstance(models[0].model.layers[0].self_attn.q_proj.base_layer, PackedLinear)
    tiny.assert_same(tiny.logits(ours.merge_and_unload(safe_merge=safe_merge)), wanted, 1e-3)


WRITES = {
    "in place": lambda linear: linear.weight.zero_(),
    "view": lambda linear: linear.weight.detach()[:].zero_(),
    "data": lambda linear: setattr(linear.weight, "data", torch.zeros(8, 32)),
    "loaded": lambda linear: linear.load_state_dict({"weight": torch.zeros(8, 32)}),
    "parameter": lambda linear: setattr(linear, "weight", nn.Parameter(torch.zeros(8, 32))),
}


@pytest.mark.parametrize("write", WRITES)
def test_reads_leave_a_weight_packed_and_no_write_is_lost(write):
    packed, x = moe_ops.quantize(torch.randn(1, 8, 32), "int4-g32"), torch.randn(3, 32)
    linear = PackedLinear(packed)
    assert (linear.weight.shape, linear.half().weight.dtype) == ((8, 32), torch.float16)
    tiny.assert_same(nn.functional.linear(x, linear.float().weight), linear(x))
    assert type(linear) is PackedLinear
    WRITES[write](linear)
    assert not linear(x).any() and list(linear.state_dict()) == ["weight"]


def test_num_parameters(models):
    packed, dense = models
    for model in (packed, copy.deepcopy(packed), adapt(copy.deepcopy(packed), target_modules=["q_proj"]).unload()):
        assert model.num_parameters() == dense.num_parameters()
        assert model.model.num_parameters(exclude_embeddings=True) == dense.model.num_parameters(
            exclude_embeddings=True
        )
    assert packed.num_parameters(only_trainable=True) == sum(p.numel() for p in packed.parameters())


def test_preparing_makes_no_reference_cycle():
    model = tiny.qwen3()
    model.lm_head = PackedLinear(moe_ops.quantize(model.lm_head.weight[None], "int8"))
    hf.prepare(hf.prepare(tiny.qwen3()))  # the probes are garbage of their own
    weight = weakref.ref(hf.prepare(model).model.layers[0].mlp.experts.down_proj)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def second_adapter(model, folder):
    adapted = adapt(model, target_modules=["q_proj"])
    adapted.load_adapter(folder, "second")
    adapted.set_adapter("second")


ROUTES = {
    "PeftModel.from_pretrained": peft.PeftModel.from_pretrained,
    "PeftModel.load_adapter": second_adapter,
    "load_adapter": lambda model, folder: model.load_adapter(str(folder)),
    "get_peft_model": lambda model, folder: peft.get_peft_model(model, peft.LoraConfig.from_pretrained(folder)),
    "add_adapter": lambda model, folder: model.add_adapter(peft.LoraConfig.from_pretrained(folder)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_adapter_for_a_packed_linear_as_a_parameter_is_refused(route, models, tmp_path):
    targets = ["q_proj.weight"]
    adapt(models[1], target_modules=["k_proj"], target_parameters=targets).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"LoRA for .*q_proj.weight"):
        ROUTES[route](copy.deepcopy(models[0]), tmp_path / "adapter")


@pytest.mark.parametrize("route", list(ROUTES)[:3])
def test_an_adapter_for_packed_experts_loads_by_every_route(route, models, tmp_path):
    tuned = adapt(models[1], target_modules=["k_proj"], target_parameters=EXPERTS)
    tuned.save_pretrained(tmp_path / "adapter")
    ROUTES[route](models[0], tmp_path / "adapter")
    tiny.assert_same(tiny.logits(models[0]), tiny.logits(tuned), 1e-3)


@pytest.mark.parametrize("route", list(ROUTES)[:3])
def test_expert_tensors_that_the_config_does_not_announce_are_refused(route, models, tmp_path):
    adapt(models[1], target_modules=["k_proj"], target_parameters=EXPERTS).save_pretrained(tmp_path / "adapter")
    peft.LoraConfig(r=4, target_modules=["k_proj"]).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"LoRA weights for packed experts.*experts"):
        ROUTES[route](models[0], tmp_path / "adapter")


@pytest.mark.parametrize("route", ["PeftModel.from_pretrained", "load_adapter"])
def test_an_adapter_for_the_attention_loads(route, models, tmp_path):
    tuned = adapt(models[1], target_modules=["q_proj", "k_proj"])
    tuned.save_pretrained(tmp_path / "adapter")
    ROUTES[route](models[0], tmp_path / "adapter")
    tiny.assert_same(tiny.logits(models[0]), tiny.logits(tuned), 1e-3)
