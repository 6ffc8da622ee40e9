"""Checkpoints load as their packers write them."""

import re

import pytest
import tiny
import torch
from tiny import assert_same, integers, linears, logits, nvfp4, saved, stacks, words, write

import moe_ops.hf
from moe_ops.hf.layout import find_experts


def stock_logits(model, folder, tensors, config):
    """transformers' own result for unquantised tensors."""
    return logits(type(model).from_pretrained(write(folder, tensors, config), experts_implementation="eager"))


def check(folder, wanted):
    assert_same(logits(moe_ops.hf.from_pretrained(folder)), wanted)


@pytest.mark.parametrize(("packing", "offset"), [("auto_round:auto_gptq", 1), ("auto_round", 0)])
def test_auto_round(tmp_path, packing, offset):
    """AutoRound's default export holds GPTQ's tensors, without g_idx, under a quant_method of its own."""
    model = tiny.qwen3()
    plain, config = saved(model, tmp_path)
    tensors = {}
    extra = {"model.layers.0.mlp.gate": {"bits": 16}, "q_proj": {"bits": 8}, r".*layers\.1\..*down_proj": {"bits": 8}}
    for key, w in plain.items():
        if "_proj" not in key:
            tensors[key] = w
            continue
        name = key.removesuffix(".weight")
        bits = 8 if "q_proj" in name or ("layers.1" in name and "down_proj" in name) else 4
        codes, scale = integers(w, 32, bits)
        zeros = words(torch.full(scale.T.shape, 2 ** (bits - 1) - offset), bits)
        tensors |= {f"{name}.qweight": words(codes, bits).T, f"{name}.scales": scale.T, f"{name}.qzeros": zeros}
    wanted = stock_logits(model, tmp_path / "rounded", plain, config)
    settings = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    settings |= {"bits": 4, "group_size": 32, "sym": True, "extra_config": extra}
    check(write(tmp_path / "packed", tensors, config | {"quantization_config": settings}), wanted)


def test_nvfp4_experts_beside_fp8_linears(tmp_path):
    """In NVIDIA's DeepSeek-V4, quant_method stays fp8, and only the routed experts are ModelOpt NVFP4."""
    model = tiny.deepseek_v4(hidden_size=128, moe_intermediate_size=64, n_routed_experts=4)
    plain, config = saved(model, tmp_path)
    tensors = {}
    for key, w in plain.items():
        stem = key.removeprefix("model.").removesuffix("weight")
        if ".experts." in key:
            tensors |= {stem + suffix: t for suffix, t in nvfp4(w).items()}
        elif "shared_experts" in key and key.endswith(".weight"):
            scale = 2 ** (w.abs().max() / 448).log2().ceil()
            codes = (w / scale).to(torch.float8_e4m3fn)
            w.copy_(codes.float() * scale)
            tensors[stem + "weight"] = codes
            tensors[stem + "scale"] = scale.expand([-(-size // 128) for size in w.shape]).to(torch.float8_e8m0fnu)
        else:
            tensors[key.removeprefix("model.")] = w
    wanted = stock_logits(model, tmp_path / "rounded", plain, config)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic"}
    settings |= {"weight_block_size": [128, 128], "quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}
    layer = {"quant_algo": "NVFP4", "group_size": 16}
    settings["quantized_layers"] = {f"layers.{i}.ffn.experts": layer for i in range(2)}
    config |= {"expert_dtype": "fp4", "quantization_config": settings}
    check(write(tmp_path / "packed", tensors, config), wanted)


def nvfp4_one_by_one(model, folder, pattern, algorithm="NVFP4"):
    """A ModelOpt checkpoint that names each expert's linears by `pattern`. Rounds the model to match."""
    tensors, config = saved(model, folder)
    for name, stack in stacks(model).items():
        del tensors[name]
        for expert, part, w in linears(name, stack):
            stem = pattern.format(layer=name.rpartition(".experts.")[0], expert=expert, part=part)
            tensors |= {f"{stem}.{suffix}": t for suffix, t in nvfp4(w).items()}
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16}
    return write(folder / "packed", tensors, config | {"quantization_config": settings})


def test_gemma4_experts_under_moe(tmp_path):
    """Some exports of Gemma 4 have `layers.N.moe.experts`, where transformers has `layers.N.experts`."""
    model = tiny.gemma4(hidden_size=128, moe_intermediate_size=64, num_experts=4)
    folder = nvfp4_one_by_one(model, tmp_path, "{layer}.moe.experts.{expert}.{part}")
    check(folder, logits(model))


def test_expert_number_after_the_projection(tmp_path):
    """ModelOpt names Qwen3-VL's experts `experts.gate_proj.0`, not `experts.0.gate_proj`."""
    text = dict(hidden_size=128, moe_intermediate_size=64, num_experts=4, num_experts_per_tok=2, num_key_value_heads=2)
    text |= dict(head_dim=64, rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[12, 10, 10]))
    vision = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, deepstack_visual_indexes=[])
    model = tiny.build_multimodal("qwen3_vl_moe", text, vision | {"out_hidden_size": 128})
    folder = nvfp4_one_by_one(model, tmp_path, "{layer}.experts.{part}.{expert}")
    check(folder, logits(model))


def test_gpt_oss_with_gate_and_up_apart(tmp_path):
    """llm-compressor writes gpt-oss's experts one by one, with gate and up apart and a bias for each."""
    model = tiny.gpt_oss(hidden_size=64, intermediate_size=64, num_local_experts=4, num_experts_per_tok=2)
    tensors, config = saved(model, tmp_path)
    halves = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    for name, stack in stacks(model).items():
        del tensors[name], tensors[f"{name}_bias"]
        bias = model.get_parameter(f"{name}_bias").data.normal_(std=0.1)
        for expert, w in enumerate(stack.mT):
            for part, rows in ({"down_proj": slice(None)} if name.endswith("down_proj") else halves).items():
                stem, (codes, scale) = f"{name.rpartition('.')[0]}.{expert}.{part}", integers(w[rows], 32)
                tensors |= {f"{stem}.weight_packed": words(codes), f"{stem}.weight_scale": scale}
                tensors |= {f"{stem}.weight_shape": torch.tensor(codes.shape), f"{stem}.bias": bias[expert, rows]}
    check(write(tmp_path / "packed", tensors, config | {"quantization_config": tiny.packed_int4(32)}), logits(model))


def test_kimi_k2(tmp_path):
    """Kimi K2 has a model_type of its own, but names an architecture that transformers has: DeepseekV3ForCausalLM."""
    model = tiny.deepseek_v3(hidden_size=64, moe_intermediate_size=32, n_routed_experts=4, num_experts_per_tok=2)
    tensors, config = saved(model, tmp_path)
    check(write(tmp_path / "kimi", tensors, config | {"model_type": "kimi_k2"}), logits(model))


def test_llama4_transposed_nvfp4_stacks(tmp_path):
    """ModelOpt keeps Llama 4's NVFP4 stacks transposed: codes [E, K / 2, N] and scales [E, K / 16, N]."""
    sizes = dict(hidden_size=128, intermediate_size=64, num_local_experts=4, num_experts_per_tok=1)
    model = tiny.build("llama4_text", head_dim=32, num_key_value_heads=2, intermediate_size_mlp=64, **sizes)
    tensors, config = saved(model, tmp_path)
    for name, stack in stacks(model).items():
        packed = nvfp4(stack.mT)
        tensors |= {name: packed["weight"].mT, f"{name}_weight_scale": packed["weight_scale"].mT}
        tensors |= {f"{name}_{suffix}": packed[suffix] for suffix in ("weight_scale_2", "input_scale")}
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    check(write(tmp_path / "packed", tensors, config), logits(model))


def test_mlx(tmp_path):
    """An MLX checkpoint is refused as MLX, and not as a damaged checkpoint of another kind."""
    model, group, bits = tiny.qwen3(), 64, 4
    tensors, config = saved(model, tmp_path)
    tensors = {key: t for key, t in tensors.items() if ".experts." not in key}
    for name, stack in stacks(model).items():
        parts = ("down_proj",) if name.endswith("down_proj") else ("gate_proj", "up_proj")
        for part, w in zip(parts, stack.chunk(len(parts), 1), strict=True):
            stem, (codes, scale) = f"{name.rpartition('.experts.')[0]}.switch_mlp.{part}", integers(w, group, bits)
            tensors[f"{stem}.weight"] = words(codes, bits).view(torch.uint32)
            tensors |= {f"{stem}.scales": scale, f"{stem}.biases": -(2 ** (bits - 1)) * scale}
    settings = {"group_size": group, "bits": bits}
    folder = write(tmp_path / "packed", tensors, config | {"quantization": settings, "quantization_config": settings})
    for path in (folder, write(tmp_path / "unmarked", tensors, config)):
        with pytest.raises(ValueError, match=r"MLX format.*quantize="):
            moe_ops.hf.from_pretrained(path)


def test_gguf(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for source, options in ((tmp_path, {}), (tmp_path / "model-Q4_K_M.gguf", {}), (tmp_path, {"gguf_file": "a.gguf"})):
        with pytest.raises(ValueError, match=r"GGUF format.*quantize="):
            moe_ops.hf.from_pretrained(source, **options)


@pytest.mark.parametrize("settings", [{"quant_method": "bitsandbytes"}, {"load_in_8bit": True}])
def test_bitsandbytes(tmp_path, settings):
    folder = write(tmp_path / "packed", {}, {"model_type": "qwen3_moe", "quantization_config": settings})
    with pytest.raises(ValueError, match=r"bitsandbytes format.*quantize="):
        moe_ops.Experts.from_pretrained(folder, "model.layers.0.mlp.experts")


@pytest.mark.parametrize(
    ("kinds", "formats"),
    [
        ({"up_proj": "int8"}, ("int8-g32", "int4-g32")),
        ({"experts.1.": "int8"}, ("int8-g32", "int8-g32")),
        ({"down_proj": "fp8"}, ("int4-g32", "fp8")),
        ({"down_proj": "dense"}, ("int4-g32", None)),
        ({"gate_proj": "fp8"}, (None, "int4-g32")),
        ({"experts.2.": "dense"}, (None, None)),
    ],
)
def test_formats_may_differ_by_layer_projection_and_expert(tmp_path, kinds, formats):
    """Layer 0 is unquantised, and layer 1 is int4 but for `kinds`. What no one format holds is dequantised."""
    model = tiny.qwen3()
    plain, config = saved(model, tmp_path)
    tensors = dict(plain)
    settings = tiny.packed_int4(32) | {"format": "mixed-precision"}
    groups = settings["config_groups"]
    groups["int8"] = {"targets": [], "weights": groups["group_0"]["weights"] | {"num_bits": 8}}
    groups["fp8"] = {"targets": [], "weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    for key, w in plain.items():
        name = key.removesuffix(".weight")
        kind = next((kind for part, kind in kinds.items() if part in key), "int4")
        if "layers.1.mlp.experts" not in key or kind == "dense":
            continue
        groups.get(kind, {"targets": []})["targets"].append(name)
        if kind == "fp8":
            tensors |= {key: (w * 64).to(torch.float8_e4m3fn), f"{key}_scale": torch.tensor([1 / 64])}
            w.copy_(tensors[key].float() / 64)
        else:
            codes, scale = integers(tensors.pop(key), 32, int(kind[3:]))
            tensors |= {f"{key}_packed": words(codes, int(kind[3:])), f"{key}_scale": scale}
            tensors[f"{key}_shape"] = torch.tensor(w.shape)
    wanted = stock_logits(model, tmp_path / "rounded", plain, config)
    loaded = moe_ops.hf.from_pretrained(write(tmp_path / "packed", tensors, config | {"quantization_config": settings}))
    experts = loaded.model.layers[1].mlp.experts
    assert tuple(getattr(w, "format", None) for w in (experts.gate_up_proj, experts.down_proj)) == formats
    assert_same(logits(loaded), wanted)
    loaded.save_pretrained(tmp_path / "again")
    check(tmp_path / "again", wanted)


def test_packed_stacks(tmp_path):
    """compressed-tensors packs Gemma 4's stacks as gate_up_proj_packed and gate_up_proj_scale, with no shape tensor."""
    model = tiny.gemma4(hidden_size=128, moe_intermediate_size=64, num_experts=4)
    tensors, config = saved(model, tmp_path)
    for name, stack in stacks(model).items():
        del tensors[name]
        codes, scale = integers(stack, 32)
        tensors |= {f"{name}_packed": words(codes), f"{name}_scale": scale}
    check(write(tmp_path / "packed", tensors, config | {"quantization_config": tiny.packed_int4(32)}), logits(model))


def aria_text():
    return tiny.build("aria_text", hidden_size=64, intermediate_size=96, moe_num_experts=4)


def ergo():
    sizes = dict(moe_intermediate_size=96, first_dense_intermediate_size=64, shared_intermediate_size=64)
    return tiny.build("ergo", hidden_size=64, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2, **sizes)


def step3p7():
    text = dict(hidden_size=64, intermediate_size=64, moe_intermediate_size=96, share_expert_dim=64, head_dim=32)
    text |= dict(n_routed_experts=4, num_experts_per_tok=2, num_key_value_heads=2, sliding_window=8)
    vision = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    return tiny.build_multimodal("step3p7", text | {"mlp_layer_types": ["dense", "sparse"]}, vision)


def inkling2_text():
    sizes = dict(hidden_size=64, moe_intermediate_size=96, n_routed_experts=4, num_experts_per_tok=2, head_dim=32)
    sizes |= dict(num_key_value_heads=2, swa_num_attention_heads=2, swa_num_key_value_heads=2, swa_head_dim=32)
    return tiny.build("inkling2_text", unpadded_vocab_size=64, eos_token_id=1, **sizes)


@pytest.mark.parametrize("make", [aria_text, ergo, step3p7, inkling2_text])
def test_quantize_save_and_reload(tmp_path, make):
    """What transformers saves can be quantised as it loads, saved packed, and loaded again."""
    model = make()
    if not find_experts(model):
        pytest.skip("in this transformers, its experts take no experts_implementation")
    model.save_pretrained(tmp_path / "plain")
    assert_same(logits(type(model).from_pretrained(tmp_path / "plain")), logits(model))
    wanted = logits(tiny.rounded(model, "int8-g32"))
    packed = moe_ops.hf.from_pretrained(tmp_path / "plain", quantize="int8-g32")
    assert_same(logits(packed), wanted)
    packed.save_pretrained(tmp_path / "packed")
    check(tmp_path / "packed", wanted)


def test_unquantised_experts_under_a_name_that_transformers_lacks(tmp_path):
    model = tiny.qwen3()
    tensors, config = saved(model, tmp_path)
    tensors = {re.sub(r"experts\.(\d)\.(\w+)", r"experts.\2.\1", key): w for key, w in tensors.items()}
    loaded = moe_ops.hf.from_pretrained(write(tmp_path / "renamed", tensors, config))
    assert_same(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "again")
    assert_same(logits(type(model).from_pretrained(tmp_path / "again")), logits(model))


def test_transposed_stacks_that_are_square(tmp_path):
    """With hidden = 2 * intermediate, only down_proj shows that gate_up_proj is transposed."""
    model = tiny.qwen3()
    tensors = model.state_dict() | {name: stack.mT for name, stack in stacks(model).items()}
    check(write(tmp_path / "swapped", tensors, saved(model, tmp_path)[1]), logits(model))
