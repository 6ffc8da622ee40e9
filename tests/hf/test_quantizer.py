"""moe_ops as a quantisation method of transformers' own loader, and the linears that stay packed."""

import pytest
import tiny
import torch
import transformers
from saved import FOLDER, NAMES, Saved
from tiny import assert_same, logits
from transformers import AutoModelForCausalLM

import moe_ops.hf
from moe_ops import QuantizedWeight
from moe_ops.checkpoints import layer
from moe_ops.hf import MoeOpsConfig, filling

SIZES = dict(hidden_size=64, intermediate_size=32, num_local_experts=4, num_experts_per_tok=2)


def packed(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedWeight)}


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss", "llama4_text"])
def test_transformers_quantises_saves_and_reloads(tmp_path, model_type, device):
    tiny.build(model_type, num_key_value_heads=2, head_dim=32, **SIZES).save_pretrained(tmp_path / "plain")
    wanted = logits(moe_ops.hf.from_pretrained(tmp_path / "plain", "int4-g32"))
    options = {"quantization_config": MoeOpsConfig("int4-g32"), "output_loading_info": True, "device_map": device}
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", **options)
    assert not any(report.values())
    assert [weight.format for weight in packed(model).values()] == ["int4-g32"] * 4
    assert_same(logits(model.cpu()), wanted, 1e-4 if device == "cpu" else 0.05)  # a GPU may round a tie the other way
    model.save_pretrained(tmp_path / "packed", max_shard_size="100KB")
    again, report = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(report.values())
    assert logits(again).equal(logits(model))
    halved = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in halved.parameters()} == {torch.bfloat16}


def test_pipeline(tmp_path):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tiny.qwen3().save_pretrained(tmp_path / "plain")
    tokenizer.save_pretrained(tmp_path / "plain")
    options = {"quantization_config": MoeOpsConfig("int4")}
    first = transformers.pipeline("text-generation", str(tmp_path / "plain"), model_kwargs=options, device="cpu")
    first.model.save_pretrained(tmp_path / "packed")
    tokenizer.save_pretrained(tmp_path / "packed")
    second = transformers.pipeline("text-generation", str(tmp_path / "packed"), device="cpu")
    assert len(packed(first.model)) == len(packed(second.model)) == 4
    texts = [pipeline("5 9", max_new_tokens=3, do_sample=False)[0]["generated_text"] for pipeline in (first, second)]
    assert texts[0] == texts[1] != "5 9"


def test_what_the_quantizer_cannot_do_is_refused(tmp_path):
    with pytest.raises(ValueError, match="int3"):
        MoeOpsConfig("int3")
    tiny.build("llama", hidden_size=32, intermediate_size=32).save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=MoeOpsConfig())


@pytest.mark.parametrize("name", [name for name in NAMES if name != "gpt-oss-mxfp4"])
def test_quantised_linears_stay_packed(tmp_path, name):
    model = moe_ops.hf.from_pretrained(FOLDER / name)
    attention = model.model.layers[0].self_attn
    on_disk = sum(tensor.nbytes for key, tensor in Saved(name).tensors.items() if ".self_attn." in key)
    assert len(packed(attention)) == 4
    assert sum(tensor.nbytes for tensor in attention.state_dict().values()) < 1.1 * on_disk
    model.save_pretrained(tmp_path)
    for again in (moe_ops.hf.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert packed(again).keys() == packed(model).keys()
        assert logits(again).equal(logits(model))


@pytest.mark.parametrize("name", ["gptq-v2-asym-act-order", "fp8-tensor-static", "gpt-oss-mxfp4"])
def test_batches_of_any_size_give_the_same_weights(name, device, monkeypatch):
    wanted = moe_ops.hf.from_pretrained(FOLDER / name).state_dict()
    monkeypatch.setattr(layer, "_CPU_BATCH_BYTES", 60_000)
    monkeypatch.setattr(layer, "_GPU_BATCH_BYTES", 60_000)
    for key, tensor in moe_ops.hf.from_pretrained(FOLDER / name, device_map=device).state_dict().items():
        assert tensor.cpu().flatten().view(torch.uint8).equal(wanted[key].flatten().view(torch.uint8)), key


def test_experts_are_quantised_a_few_at_a_time(tmp_path, monkeypatch):
    tiny.gpt_oss(**SIZES).save_pretrained(tmp_path)
    wanted = moe_ops.hf.from_pretrained(tmp_path, "int4").state_dict()
    monkeypatch.setattr(filling, "_QUANTIZE_BATCH_WEIGHTS", 3 * 3 * 64 * 32)
    torch.testing.assert_close(moe_ops.hf.from_pretrained(tmp_path, "int4").state_dict(), wanted, atol=0, rtol=0)


def test_readers_keep_their_order_and_run_only_a_little_ahead():
    started = []
    jobs = [lambda number=number: started.append(number) or number for number in range(9)]
    for number, result in enumerate(filling._run_ahead(jobs, 3)):
        assert result == number > max(started) - 3
    assert len(started) == 9
