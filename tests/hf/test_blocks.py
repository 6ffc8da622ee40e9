"""Whole MoE blocks through `fused_moe`, against transformers' own routers and loop."""

import copy
import pickle

import architectures
import pytest
import tiny
import torch
from torch import nn

import moe_ops
from moe_ops import hf
from moe_ops.hf.linear import PackedLinear

IDS = torch.tensor([tiny.TOKENS])
ROUTES_AS_WE_CAN = ("afmoe", "deepseek_v2", "deepseek_v3", "dots1", "ernie4_5_moe", "glm4", "glm5_next", "gpt_oss")
ROUTES_AS_WE_CAN += ("granitemoe", "hunyuan_v1", "hy_v3", "hy_v4", "jamba", "kimi_linear", "laguna", "lfm2", "minimax")
ROUTES_AS_WE_CAN += ("mixtral", "nemotron_h", "olmoe", "qwen2", "qwen3")


def operators(function, *arguments, **options):
    """The result, and the names of the outermost operators of ours that ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*arguments, **options)
    names = set()
    for event in profile.events():
        parent = event.cpu_parent
        while parent is not None and not parent.name.startswith("moe::"):
            parent = parent.cpu_parent
        if parent is None and event.name.startswith("moe::"):
            names.add(event.name.removeprefix("moe::"))
    return result, names


def pair(name, device="cpu"):
    eager = architectures.build(name).to(device)
    ours = copy.deepcopy(eager)
    ours.set_experts_implementation("moe_ops")
    return hf.prepare(ours), eager


def block_of(model):
    return model.model.layers[-1].mlp


def assert_agree(ours, eager, wanted_operators, **options):
    got, used = operators(ours, IDS.to(ours.device), use_cache=False, **options)
    wanted = eager(IDS.to(ours.device), use_cache=False, **options)
    tiny.assert_same(got[0], wanted[0])
    assert wanted_operators is None or used == wanted_operators
    return got, wanted, used


@pytest.mark.parametrize("name", architectures.NAMES)
def test_every_architecture(name, device):
    ours, eager = pair(name, device)
    options = {"output_router_logits": True} if "router_logits" in (eager._can_record_outputs or ()) else {}
    got, wanted, used = assert_agree(ours, eager, None, **options)
    assert used == {"fused_moe"} if name.startswith(ROUTES_AS_WE_CAN) else used
    for field in ("router_logits", "aux_loss"):
        torch.testing.assert_close(got.get(field), wanted.get(field), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3", "gpt_oss"])
def test_gradients_with_the_auxiliary_loss(name):
    gradients = []
    for model in pair(name):
        model.router_aux_loss_coef = 1.0
        model.train().requires_grad_()(IDS, labels=IDS, output_router_logits=True).loss.backward()
        gradients.append({key: parameter.grad for key, parameter in model.named_parameters()})
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "laguna"])
def test_logits_are_rounded_as_the_router_rounds_them(name):
    ours, eager = (block_of(model).bfloat16() for model in pair(name))
    x = torch.randn(1, 2000, 64).bfloat16()
    errors = (ours(x) - eager(x)).norm(dim=2) / eager(x).norm(dim=2)
    assert (errors > 0.05).sum() <= 12  # exact ties may go either way
    recipe = ours._fusion.recipe
    assert recipe.logits_are_float32[False] == (name == "deepseek_v3")


def double(module, arguments, output):
    return 2 * output


CHANGES = {
    "top_k": (lambda block: setattr(block.gate, "top_k", 3), False),
    "router hook": (lambda block: block.gate.register_forward_pre_hook(lambda _, inputs: (-inputs[0],)), False),
    "experts hook": (lambda block: block.experts.register_forward_hook(double), False),
    "gate hook": (lambda block: block.shared_expert_gate.register_forward_hook(double), False),
    "block hook": (lambda block: block.register_forward_hook(double), True),
    "shared hook": (lambda block: block.shared_expert.up_proj.register_forward_hook(double), True),
    "shared activation": (lambda block: setattr(block.shared_expert, "act_fn", nn.Tanh()), True),
    "no shared expert": (lambda block: setattr(block, "shared_expert", nn.Identity()), True),
    "written": (lambda block: block.shared_expert.up_proj.weight.data.neg_(), True),
    "data": (lambda block: setattr(block.shared_expert.up_proj.weight, "data", torch.eye(32, 64)), True),
    "assigned": (
        lambda block: block.load_state_dict({k: -v for k, v in block.state_dict().items()}, assign=True),
        True,
    ),
    "cast": (lambda block: block.half().float(), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_block_that_is_changed_afterwards(name):
    change, stays_fused = CHANGES[name]
    models = pair("qwen2_moe")
    for model in models:
        change(block_of(model))
    assert_agree(*models, {"fused_moe"} if stays_fused else {"fused_moe", "fused_experts"})


def test_another_implementation_afterwards():
    models = pair("qwen2_moe")
    models[0].set_experts_implementation("eager")
    assert_agree(*models, set())


def test_jitter_and_capped_logits_keep_their_own_code(monkeypatch):
    monkeypatch.setitem(architectures.CHANGES, "mixtral", {"router_jitter_noise": 0.01})
    monkeypatch.setitem(architectures.CHANGES, "laguna", {"moe_router_logit_softcapping": 500.0})
    ours, eager = pair("mixtral")
    assert_agree(ours, eager, {"fused_moe"})
    assert operators(ours.train(), IDS)[1] == {"fused_experts"}
    assert_agree(*pair("laguna"), {"fused_experts"})


def runs_shared_expert_itself(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        block_of(model)(torch.randn(1, 3, 64))
    return any(event.cpu_parent is None and event.name in ("aten::linear", "moe::linear") for event in profile.events())


def test_copies_and_casts_stay_fused_and_save(tmp_path):
    ours, eager = pair("qwen2_moe")
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours).double().float()):
        assert_agree(model, eager, {"fused_moe"})
        assert not runs_shared_expert_itself(model)
    ours.save_pretrained(tmp_path)
    assert_agree(hf.from_pretrained(tmp_path), eager, None)


@pytest.mark.parametrize("format", ["int4-g32", "int8", "nvfp4", "fp8-b32x32", "fp8-b64x32"])
def test_a_packed_shared_expert(format):
    ours, eager = pair("qwen2_moe")
    for name in ("gate_proj", "up_proj", "down_proj"):
        dense = getattr(block_of(eager).shared_expert, name)
        packed = moe_ops.quantize(dense.weight[None], format)
        dense.weight.copy_(packed.dequantize()[0])
        setattr(block_of(ours).shared_expert, name, PackedLinear(packed))
    assert_agree(hf.prepare(ours), eager, None)
    assert runs_shared_expert_itself(ours) == (format == "fp8-b64x32")  # a block would span gate and up
    if format == "int4-g32":
        block_of(ours).shared_expert.up_proj.packed.scale.data.mul_(2)
        block_of(eager).shared_expert.up_proj.weight.mul_(2)
        assert_agree(ours, eager, None, output_router_logits=True)  # transformers cannot add its hooks in a trace
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="aot_eager")
        got, wanted, _ = assert_agree(ours, eager, None, output_router_logits=True)
        torch.testing.assert_close(got.router_logits, wanted.router_logits, atol=1e-4, rtol=1e-4)
        assert_agree(ours, eager, {"fused_moe"}, output_router_logits=True)


@pytest.mark.parametrize(
    "targets", [{"target_modules": ["gate_proj", "up_proj"]}, {"target_parameters": ["gate.weight"]}]
)
def test_peft_inside_a_block(targets):
    peft = pytest.importorskip("peft")
    models = []
    for model in pair("qwen2_moe"):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets)))
    with torch.no_grad():
        assert_agree(*models, None)
        assert_agree(*(model.merge_and_unload() for model in models), {"fused_moe"})


def test_batch_invariance(device):
    model = hf.prepare(pair("qwen2_moe", device)[0].bfloat16(), batch_invariant=True)
    x = torch.randn(1, 300, 64).to(device, torch.bfloat16)
    for module in (block_of(model), model.lm_head):
        assert module(x)[:, 5:6].equal(module(x[:, 5:6]))
    assert operators(model, IDS.to(device))[1] == {"fused_moe", "linear"}
