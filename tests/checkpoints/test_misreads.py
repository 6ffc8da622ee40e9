"""A checkpoint gives the model that was saved, or an error that names the cause. Never another model."""

import re

import pytest
import tiny
import torch
import transformers
from saved import FOLDER
from tiny import assert_same, logits, right_or_refused, saved, write

import moe_ops
import moe_ops.hf

FIXTURE_TOLERANCE = 1e-2  # the packers' own dequantisers round their results


@pytest.mark.parametrize(("method", "block"), [("row", None), ("tensor", None), ("block", [32, 32])])
def test_fp8_scales_that_divide(tmp_path, method, block):
    """With weight_scale_semantics "inverse", GPTQModel's weight is the code divided by weight_scale_inv."""
    model, prefix = tiny.qwen3(), "model.layers.0.mlp.experts"
    tensors, config = saved(model, tmp_path)
    config["quantization_config"] = tiny.dividing_fp8(tensors, method, block)
    experts = moe_ops.Experts.from_pretrained(write(tmp_path / "packed", tensors, config), prefix)
    assert_same(experts.w1.dequantize(), model.get_submodule(prefix).gate_up_proj, 0.04)
    assert_same(experts.w2.dequantize(), model.get_submodule(prefix).down_proj, 0.04)


def check_last_layer(model, folder, cause):
    """`Experts.from_pretrained` computes what the model's own last experts do, on inputs that reach any clamp."""
    own = model.get_submodule(list(tiny.stacks(model))[-1].rpartition(".")[0])
    prefix = max(key.partition(".experts.")[0] for key in tiny.read(folder)[0] if ".experts." in key) + ".experts"
    x, weights, ids = tiny.routed(8, own.down_proj.shape[1], len(own.down_proj))
    wanted = own(20 * x, ids, weights)
    right_or_refused(lambda: moe_ops.Experts.from_pretrained(folder, prefix)(20 * x, weights, ids), wanted, cause)


def test_clamp_under_another_key(tmp_path):
    """Bailing's experts clamp at expert_swiglu_limit_list."""
    sizes = dict(hidden_size=64, intermediate_size=64, moe_intermediate_size=32, num_experts=4, num_experts_per_tok=2)
    sizes |= dict(num_key_value_heads=2, n_group=1, topk_group=1, first_k_dense_replace=1, kv_lora_rank=32)
    model = tiny.build("bailing_hybrid", expert_swiglu_limit_list=[4, 4], **sizes)
    model.save_pretrained(tmp_path)
    check_last_layer(model, tmp_path, "limit|clamp")


def test_clamp_left_to_its_default(tmp_path):
    """DeepSeek-V4's experts clamp at 10 when config.json leaves swiglu_limit out."""
    tensors, config = saved(tiny.deepseek_v4(hidden_size=64, moe_intermediate_size=32, n_routed_experts=4), tmp_path)
    del config["swiglu_limit"]
    folder = write(tmp_path / "terse", tensors, config)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    check_last_layer(model, folder, "limit|clamp")


def test_norm_after_each_expert(tmp_path):
    """Muse Spark normalises each expert's output before the weighted sum."""
    sizes = dict(hidden_size=64, moe_hidden_size=64, intermediate_size=64, moe_intermediate_size=32)
    sizes |= dict(num_local_experts=4, num_experts_per_tok=2, num_key_value_heads=2)
    model = tiny.build("muse_spark_text", auto=transformers.AutoModel, **sizes)
    model.save_pretrained(tmp_path)
    check_last_layer(model, tmp_path, "norm")


def check_fixture(name, folder, **options):
    """`folder` gives the output of the fixture `name`."""
    prefix, inputs, wanted = tiny.expected(FOLDER / name)
    assert_same(moe_ops.Experts.from_pretrained(folder, prefix, **options)(*inputs), wanted, FIXTURE_TOLERANCE)


@pytest.mark.parametrize("options", [{}, {"activation": "swigluoai"}])
def test_gpt_oss_inside_another_model(tmp_path, options):
    """gpt-oss keeps its activation and its interleaved rows when its config sits under llm_config."""
    tensors, config = tiny.read(FOLDER / "gpt-oss-mxfp4")
    outer = {"model_type": "internvl_chat", "llm_config": config, "quantization_config": config["quantization_config"]}
    check_fixture("gpt-oss-mxfp4", write(tmp_path / "nested", tensors, outer), **options)


def test_interleaved_with_gate_and_up_stored_apart():
    """Rows that were stacked as halves are not run as if they were interleaved."""
    check_fixture("awq", FOLDER / "awq", interleaved=True)


@pytest.mark.parametrize(("label", "added"), [("gptq", 0x11111111), ("gptq_v2", 0)], ids=["v2-as-v1", "v1-as-v2"])
def test_symmetric_gptq_with_the_wrong_label(tmp_path, label, added):
    """With sym, every 4-bit zero point is 8. A label that makes them 7 or 9 is not believed."""
    tensors, config = tiny.read(FOLDER / "gptq-v1-sym")
    tensors |= {key: zeros + added for key, zeros in tensors.items() if key.endswith("qzeros")}
    config["quantization_config"] |= {"format": label, "checkpoint_format": label}
    check_fixture("gptq-v1-sym", write(tmp_path / "relabelled", tensors, config))


def test_gptq_format_against_a_side_file(tmp_path):
    """config.json counts before a side file, also when the two spell the format's key differently."""
    tensors, config = tiny.read(FOLDER / "gptq-v2-asym-act-order")
    del config["quantization_config"]["checkpoint_format"]
    folder = write(tmp_path / "mixed", tensors, config, quantize_config={"checkpoint_format": "gptq"})
    check_fixture("gptq-v2-asym-act-order", folder)


def test_null_gptq_formats(tmp_path):
    """A null in config.json says nothing, so the side file's format counts."""
    tensors, config = tiny.read(FOLDER / "gptq-v2-asym-act-order")
    side = dict(config["quantization_config"])
    config["quantization_config"] |= {"format": None, "checkpoint_format": None}
    check_fixture("gptq-v2-asym-act-order", write(tmp_path / "null", tensors, config, quantize_config=side))


def test_zero_points_without_symmetric(tmp_path):
    """compressed-tensors zero points that are not zero are never dropped."""
    tensors, config = tiny.read(FOLDER / "ct-int8-asym")
    del config["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"]
    check_fixture("ct-int8-asym", write(tmp_path / "terse", tensors, config))


def test_variant(tmp_path):
    """variant="ema" reads model.ema.safetensors, as in transformers."""
    ema = tiny.qwen3(seed=1)
    tiny.qwen3().save_pretrained(tmp_path)
    ema.save_pretrained(tmp_path, variant="ema")
    assert_same(logits(type(ema).from_pretrained(tmp_path, variant="ema")), logits(ema))
    assert_same(logits(moe_ops.hf.from_pretrained(tmp_path, variant="ema")), logits(ema))


def test_shards_saved_over_a_single_file(tmp_path):
    """The shards that were saved last are read, not the model.safetensors that was there before."""
    tiny.qwen3().save_pretrained(tmp_path)
    packed = moe_ops.hf.from_pretrained(tmp_path, quantize="int4-g32")
    packed.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_same(logits(moe_ops.hf.from_pretrained(tmp_path)), logits(packed))
    with pytest.raises(ValueError, match="delete the older files"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    packed.save_pretrained(tmp_path)  # which leaves the index behind
    assert_same(logits(moe_ops.hf.from_pretrained(tmp_path)), logits(packed))


def test_mistral_large4_is_saved_and_reloaded(tmp_path):
    """A packed model can read the folder that it wrote."""
    text = dict(hidden_size=64, intermediate_size=64, moe_intermediate_size=64, n_routed_experts=4, kv_lora_rank=32)
    text |= dict(num_experts_per_tok=2, num_key_value_heads=2, index_n_heads=2)
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, head_dim=16)
    tiny.build_multimodal("mistral_large4", text, vision).save_pretrained(tmp_path / "plain")
    packed = moe_ops.hf.from_pretrained(tmp_path / "plain", quantize="int4-g32")
    packed.save_pretrained(tmp_path / "packed")
    assert_same(logits(moe_ops.hf.from_pretrained(tmp_path / "packed")), logits(packed))


def test_unused_head_with_more_experts(tmp_path):
    """A pruned model may keep its multi-token-prediction head at full width. That head is ignored."""
    model, first = tiny.qwen3(), "model.layers.1.mlp.experts.0."
    tensors, config = saved(model, tmp_path)
    for key in [key for key in tensors if key.startswith(first)]:
        tensors |= {f"mtp.layers.0.mlp.experts.{e}.{key.removeprefix(first)}": tensors[key] for e in range(8)}
    folder = write(tmp_path / "pruned", tensors, config)
    assert_same(logits(type(model).from_pretrained(folder)), logits(model))
    assert_same(logits(moe_ops.hf.from_pretrained(folder)), logits(model))


def test_transformers_alone_refuses_a_packed_folder(tmp_path, monkeypatch):
    """It skips a quantisation method that it does not know, and would run with random experts."""
    tiny.qwen3().save_pretrained(tmp_path / "plain")
    moe_ops.hf.from_pretrained(tmp_path / "plain", quantize="int4-g32").save_pretrained(tmp_path / "packed")
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "moe_ops")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", experts_implementation="eager")


@pytest.mark.parametrize("quantize", [None, "int4-g32"])
@pytest.mark.parametrize("name", ["2.down_proj.lora_A.weight", "1.act.scale", "output_norm.weight", "4.up_proj.weight"])
def test_a_tensor_of_the_experts_is_never_dropped(tmp_path, name, quantize):
    tensors, config = saved(tiny.qwen3(), tmp_path)
    prefix = "model.layers.1.mlp.experts"
    folder = write(tmp_path / "more", tensors | {f"{prefix}.{name}": torch.ones(64, 128)}, config)
    complaint = "has 5 experts" if name.startswith("4") else re.escape(name)
    with pytest.raises(ValueError, match=complaint):
        moe_ops.hf.from_pretrained(folder, quantize)
    with pytest.raises(ValueError, match=complaint):
        moe_ops.Experts.from_pretrained(folder, prefix)


@pytest.mark.parametrize("ending", ["experts.0.up_proj.weight", "q_proj.weight"])
def test_codes_without_settings_are_not_taken_for_weights(tmp_path, ending):
    tensors, config = saved(tiny.qwen3(), tmp_path)
    tensors |= {key: w.to(torch.float8_e4m3fn) for key, w in tensors.items() if key.endswith(ending)}
    with pytest.raises(ValueError, match="no quantization_config"):
        moe_ops.hf.from_pretrained(write(tmp_path / "codes", tensors, config))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_experts": 10**9}, "num_experts is 1000000000, which is past the limit"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, which is past the limit"),
        ({"vision_config": {"depth": 10**6}}, "depth is 1000000, which is past the limit"),
        ({"vocab_size": 10**11}, "describes a model of .* parameters, but the weights"),
        ({"transformers_weights": "../model.safetensors"}, "outside the checkpoint's folder"),
    ],
)
def test_configs_past_the_limits(tmp_path, changes, complaint):
    tensors, config = tiny.read(FOLDER / "awq")
    with pytest.raises(ValueError, match=complaint):
        moe_ops.hf.from_pretrained(write(tmp_path / "large", tensors, config | changes))


@pytest.mark.parametrize("shard", ["../other/model.safetensors", "{folder}/model.safetensors", "..\\model.safetensors"])
def test_a_shard_outside_the_folder(tmp_path, shard):
    tensors, config = tiny.read(FOLDER / "awq")
    other = write(tmp_path / "other", tensors, config)
    index = {"model.safetensors.index": {"weight_map": dict.fromkeys(tensors, shard.format(folder=other))}}
    folder = write(tmp_path / "own", {}, config, **index)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="outside the checkpoint's folder"):
        moe_ops.hf.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["packed", "gpt-oss-mxfp4", "awq"])
def test_a_subset_copies_only_its_own_bytes(tmp_path, kind):
    folder = FOLDER / kind
    if kind == "packed":
        folder = tmp_path
        moe_ops.hf.from_pretrained(FOLDER / "awq").save_pretrained(folder)

    def allocated(**options):
        with torch.profiler.profile(profile_memory=True) as profile:
            moe_ops.Experts.from_pretrained(folder, "model.layers.0.mlp.experts", **options)
        sizes = [event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten::")]
        return sum(size for size in sizes if size > 0)

    assert allocated(experts=[2]) < 0.4 * allocated()


def test_transformers_alone_refuses_packed_linears_beside_dense_experts(tmp_path, monkeypatch):
    tensors, config = saved(tiny.qwen3(), tmp_path)
    for key in [key for key in tensors if "q_proj" in key]:
        tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale": torch.ones(1)}
    config["quantization_config"] = {"quant_method": "fp8"}
    model = moe_ops.hf.from_pretrained(write(tmp_path / "fp8", tensors, config))
    model.save_pretrained(tmp_path / "packed")
    again, report = moe_ops.hf.from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert logits(again).equal(logits(model)) and not any(report.values())
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "moe_ops")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")


def test_experts_that_transformers_left_random_do_not_run():
    """That is the state in which its own loader leaves an AWQ model."""
    model = tiny.qwen3()
    model.config.quantization_config = transformers.AwqConfig()
    model.set_experts_implementation("moe_ops")
    with pytest.raises(ValueError, match=r"moe_ops\.hf\.from_pretrained"):
        logits(model)
