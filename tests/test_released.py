"""What users stored with a release opens whole, and gives the values that the release gave."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moe_ops
from moe_ops import tuning
from moe_ops.backends import triton
from moe_ops.contract import bind_experts

FOLDER = Path(__file__).with_name("released")
EXPECTED = load_file(FOLDER / "expected.safetensors")
WEIGHTS = [key.removeprefix("weights.") for key in EXPECTED if key.startswith("weights.")]


@pytest.mark.parametrize("name", WEIGHTS)
def test_packed_weights(name, device):
    state, wanted = load_file(FOLDER / "weights.safetensors"), EXPECTED[f"weights.{name}"]
    own = {key.removeprefix(f"{name}."): tensor for key, tensor in state.items() if key.startswith(f"{name}.")}
    pickled = torch.load(FOLDER / "weights.pt", weights_only=True)[name]
    for weight in (moe_ops.QuantizedWeight.from_state_dict(state, f"{name}."), pickled):
        torch.testing.assert_close(weight.state_dict(), own, rtol=0, atol=0)
        torch.testing.assert_close(weight.to(device).dequantize().cpu(), wanted, rtol=0, atol=0)

    pickled.to_empty(device=device).load_state_dict(own)
    one_hot, offsets = torch.eye(160, device=device).repeat(2, 1), torch.tensor([0, 160, 320], device=device).int()
    columns = moe_ops.grouped_mm(one_hot, pickled, offsets).cpu()
    rounds_inputs = device == "cuda" and pickled.record().format.activations
    torch.testing.assert_close(columns.view(2, 160, 4).mT, wanted, rtol=0.07 if rounds_inputs else 1e-4, atol=1e-6)


def test_a_layer():
    w1 = moe_ops.quantize(torch.ones(4, 64, 32), "int4-g32")
    experts = moe_ops.ExpertParallel(moe_ops.Experts(w1, torch.ones(4, 32, 32), w2_bias=torch.ones(4, 32)))
    layer = moe_ops.MoE(torch.ones(4, 32), experts, 2, torch.nn.Linear(32, 32), bias=torch.ones(4))
    layer.load_state_dict(load_file(FOLDER / "layer.safetensors"))
    torch.testing.assert_close(layer(EXPECTED["layer.input"]), EXPECTED["layer.output"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3-int4", "gpt-oss-mxfp4"])
def test_a_model_folder(name):
    model = pytest.importorskip("moe_ops.hf").from_pretrained(FOLDER / name)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, moe_ops.QuantizedWeight)
    logits = model(EXPECTED["input_ids"], use_cache=False).logits
    torch.testing.assert_close(logits, EXPECTED[f"{name}.logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the file is for Triton's interpreter")
@pytest.mark.filterwarnings("error:moe_ops")
def test_a_tuning_file(monkeypatch, request):
    monkeypatch.setenv("MOE_OPS_TUNING", str(FOLDER / "tuning.json"))
    tuning.settings.cache_clear()
    request.addfinalizer(tuning.settings.cache_clear)

    def call_with(tokens):
        routing = torch.ones(tokens, 2), torch.zeros(tokens, 2, dtype=torch.int32)
        return bind_experts(torch.ones(tokens, 32), torch.ones(4, 64, 32), torch.ones(4, 32, 32), *routing)

    assert [tuning.lookup(call_with(tokens)).backend for tokens in (1, 6)] == ["streaming", "triton"]
    tiles = triton.plan_experts(call_with(6)).args[0]
    assert tiles == ((16, 64, 128, 4, 4, False), (16, 64, 32, 4, 2, False))
