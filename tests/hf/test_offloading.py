"""Packed experts are most of a model, so whatever offloads a layer offloads them too."""

import accelerate
import pytest
import tiny
import torch
from saved import FOLDER
from tiny import assert_same, logits

import moe_ops.hf

FORMAT = "int8-g32"


def save(folder, layers):
    tiny.qwen3(num_experts=16, num_hidden_layers=layers).save_pretrained(folder)
    return folder


def resident(model):
    return sum(t.nbytes for t in (*model.parameters(), *model.buffers()) if not t.is_meta)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_the_model_stays_within_max_memory(tmp_path, offload_buffers):
    """A device map that sends layers to disk keeps their experts out of memory."""
    folder = save(tmp_path / "model", 8)
    whole = moe_ops.hf.from_pretrained(folder, quantize=FORMAT)
    budget = resident(whole) // 3
    options = {"device_map": "auto", "max_memory": {"cpu": budget}, "offload_buffers": offload_buffers}
    model = moe_ops.hf.from_pretrained(folder, quantize=FORMAT, offload_folder=tmp_path / "disk", **options)
    assert_same(logits(model), logits(whole))
    assert budget // 3 < resident(model) <= budget


def test_accelerate_can_offload_the_buffers(tmp_path):
    """accelerate.cpu_offload leaves the results as they were."""
    model = moe_ops.hf.from_pretrained(save(tmp_path, 2), quantize=FORMAT)
    wanted = logits(model)
    assert_same(logits(accelerate.cpu_offload(model, "cpu", offload_buffers=True)), wanted)


@pytest.mark.parametrize("name", ["awq", "gpt-oss-mxfp4"])
@pytest.mark.parametrize("place", ["disk", "cpu"])
def test_an_offloaded_layer_runs_and_saves(tmp_path, name, place, device):
    """These have packed linears, and biases."""
    tokens = torch.tensor([tiny.TOKENS], device=device)
    wanted = moe_ops.hf.from_pretrained(FOLDER / name, dtype=torch.float32, device_map=device)(tokens).logits
    main = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), main)
    options = {"dtype": torch.float32, "device_map": places | {"model.layers": place}}
    model = moe_ops.hf.from_pretrained(FOLDER / name, offload_folder=tmp_path / "disk", **options)
    assert_same(model(tokens).logits, wanted)
    assert place == main or resident(model.model.layers) == 0
    model.save_pretrained(tmp_path / "saved")
    assert_same(moe_ops.hf.from_pretrained(tmp_path / "saved", device_map=device)(tokens).logits, wanted)
