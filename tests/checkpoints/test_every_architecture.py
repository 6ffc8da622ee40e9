"""Every architecture in transformers that has experts is read rightly, or refused by name."""

import architectures
import pytest
import tiny
import torch
import transformers
from tiny import assert_same, right_or_refused

import moe_ops.hf
from moe_ops.checkpoints import Checkpoint, find_layers
from moe_ops.hf.layout import find_experts

FORMAT = "int8-g32"


@torch.no_grad()
def output(model):
    return model(input_ids=torch.tensor([tiny.TOKENS]), use_cache=False)[0]


def check_first_layer(model, folder):
    """`Experts.from_pretrained` computes what the model's own experts do, on inputs that reach any clamp."""
    own = next(iter(find_experts(model).values()))
    prefix = find_layers(Checkpoint(folder))[0]
    x, weights, ids = tiny.routed(8, own.down_proj.shape[2 if own.is_transposed else 1], len(own.down_proj))
    wanted = own(20 * x, ids, weights)
    right_or_refused(
        lambda: moe_ops.Experts.from_pretrained(folder, prefix)(20 * x, weights, ids), wanted, "norm|softcap"
    )


@pytest.mark.parametrize("name", architectures.NAMES)
def test_it_is_quantised_saved_and_reloaded(name, tmp_path, monkeypatch):
    model = architectures.build(name)
    model.save_pretrained(tmp_path / "plain")
    check_first_layer(model, tmp_path / "plain")
    packed = moe_ops.hf.from_pretrained(tmp_path / "plain", FORMAT)
    assert_same(output(packed), output(tiny.rounded(model, FORMAT)))
    packed.save_pretrained(tmp_path / "packed")
    check_first_layer(model, tmp_path / "packed")
    assert_same(output(type(model).from_pretrained(tmp_path / "packed")), output(packed), 1e-5)

    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "moe_ops")
    with pytest.raises(RuntimeError, match=r"mismatch|conversion"):
        type(model).from_pretrained(tmp_path / "packed")


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("jetmoe", dict(hidden_size=32, intermediate_size=32, num_key_value_heads=1, kv_channels=16)),
        ("doge", dict(hidden_size=32, intermediate_size=32, is_moe=True, num_experts=16, num_experts_per_tok=2)),
    ],
)
def test_experts_of_another_kind_are_refused_by_name(model_type, sizes, tmp_path):
    model = tiny.build(model_type, **sizes)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{type(model).__name__} has no experts that take"):
        moe_ops.hf.from_pretrained(tmp_path, FORMAT)
