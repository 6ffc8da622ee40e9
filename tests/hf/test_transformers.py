"""transformers models on moe_ops, against transformers' own loop over the experts."""

import copy
import json
import re

import pytest
import torch
from reference import assert_rows_close
from safetensors.torch import load_file, save_file
from saved import FOLDER, NAMES, PREFIX, Saved, error_bound, expected, relative_error

import moe_ops

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("moe_ops.hf")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "pad_token_id": 0}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 32, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "initializer_range": 0.5},  # large enough to reach its clamps
    "granitemoe": {"num_local_experts": 4},
}
LLAMA4 = {"num_local_experts": 4, "head_dim": 32, "intermediate_size_mlp": 32}
IDS = torch.tensor([[5, 9, 33, 2, 60, 17, 41]])


def tiny(model_type, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MODELS.get(model_type, LLAMA4) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("_bias"):
            parameter.normal_()
    return model.eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(model.device), use_cache=False).logits


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def operators(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return {event.name.removeprefix("moe::") for event in profile.events() if event.name.startswith("moe::")}


def assert_compiles_to_the_fused_operator(model, wanted):
    """The unfused path gives the same logits, so they alone would not tell."""
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(logits(model), wanted) < 1e-4
    assert operators(logits, model) & {"fused_experts", "fused_moe"}


@pytest.mark.parametrize("model_type", MODELS)
def test_models_match_eager_and_compiled(model_type, device):
    model = tiny(model_type, num_hidden_layers=2 if model_type == "deepseek_v3" else 1).to(device)
    wanted = logits(model)
    model.set_experts_implementation("moe_ops")
    assert operators(logits, model) == {"fused_experts"}
    assert relative_error(logits(model), wanted) < 1e-4
    assert_compiles_to_the_fused_operator(model, wanted)


def test_llama4_compiles(device, tmp_path):
    model = tiny("llama4_text", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    assert_compiles_to_the_fused_operator(hf.from_pretrained(tmp_path, device_map=device), logits(model.to(device)))


@pytest.mark.gpu
def test_generation_replays_in_graphs():
    model = hf.from_pretrained(FOLDER / "awq", dtype=torch.float16, device_map="cuda")
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    torch.compiler.reset()
    out = model.generate(IDS.cuda(), cache_implementation="static", **options)  # which compiles the decoding step
    wanted = logits(model, out.sequences)[0, -6:-1].float()
    assert (torch.cat(out.logits) - wanted).norm(dim=1).div(wanted.norm(dim=1)).median() < 0.01


def test_granite_matches_in_float32():
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(GRANITE, "model.safetensors"), str):
        pytest.skip(f"{GRANITE} is not in the cache")
    model = hf.from_pretrained(GRANITE, dtype=torch.float32, local_files_only=True)
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE, local_files_only=True)("The capital of France is")
    got = logits(model, torch.tensor([ids.input_ids]))
    model.set_experts_implementation("eager")
    torch.testing.assert_close(got, logits(model, torch.tensor([ids.input_ids])), atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_granites_layer_shape_matches_in_bfloat16(device):
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    model = tiny("granitemoe", num_hidden_layers=1, **sizes).to(device, torch.bfloat16).float()
    (experts,), x = experts_of(model), torch.randn(70, 1024).to(device, torch.bfloat16)
    weights, ids = torch.rand(70, 32).to(device, torch.bfloat16).topk(8)
    wanted = experts(x.float(), ids, weights.float())
    model.bfloat16().set_experts_implementation("moe_ops")
    for tokens in (1, 7, 70):
        assert_rows_close(experts(x[:tokens], ids[:tokens], weights[:tokens]), wanted[:tokens], 0.025)


def variant(act="silu", gate=None, norm=False, **flags):
    """An experts module of any layout, and its definition as a function of one token and one expert."""
    from transformers.activations import ACT2FN
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(**flags)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, ACT2FN[act]

    torch.manual_seed(0)
    module = Experts(transformers.PreTrainedConfig(experts_implementation="moe_ops"))
    w1, w2 = torch.randn(4, 64 if module.has_gate else 32, 48) / 7, torch.randn(4, 48, 32) / 6
    b1, b2 = (torch.randn(w.shape[:2]) * module.has_bias for w in (w1, w2))
    for name, w, bias in (("gate_up_proj" if module.has_gate else "up_proj", w1, b1), ("down_proj", w2, b2)):
        module.register_buffer(name, w.mT.contiguous() if module.is_transposed else w)
        module.register_buffer(f"{name}_bias", bias)
    if gate:
        module._apply_gate = gate
    if norm:
        module.has_post_expert_norm = True
        module._apply_post_expert_norm = lambda y, ids: torch.nn.functional.normalize(y) * (ids[:, None] + 1)

    def define(x, expert):
        h = (w1[expert] @ x + b1[expert])[None]
        y = (module._apply_gate(h) if module.has_gate else module.act_fn(h)) @ w2[expert].T + b2[expert]
        return (module._apply_post_expert_norm(y, expert[None]) if norm else y)[0]

    return module, define


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"act": "swish", "has_bias": True, "is_transposed": True}, True),
        ({"act": "gelu"}, True),
        ({"act": "gelu_pytorch_tanh"}, True),
        ({"act": "gelu_new"}, True),
        ({"act": "relu2", "has_gate": False}, True),
        ({"act": "relu2"}, False),
        ({"act": "silu", "has_gate": False, "has_bias": True}, False),
        (
            {"gate": lambda h: h[:, ::2].clamp(max=0.5) * h[:, 1::2], "is_concatenated": False, "is_transposed": True},
            False,
        ),
        ({"norm": True}, False),
    ],
)
def test_every_kind_of_module_skips_the_sentinel(options, is_fused, device):
    module, define = variant(**options)
    x, weights, ids = torch.randn(4, 48), torch.rand(4, 2), torch.tensor([[0, 3], [4, 1], [4, 4], [2, 0]])
    wanted = torch.zeros_like(x)
    for token, slot in (ids < 4).nonzero():
        wanted[token] += weights[token, slot] * define(x[token], ids[token, slot])
    module, inputs = module.to(device), [tensor.to(device) for tensor in (x, ids, weights)]
    torch.compiler.reset()
    for forward in (module, torch.compile(module, fullgraph=True, backend="eager")):
        torch.testing.assert_close(forward(*inputs).cpu(), wanted, atol=1e-4, rtol=1e-4)
        assert ("fused_experts" in operators(forward, *inputs)) == is_fused


def fp8_module(name, block_size, scheme, **changes):
    """transformers' own FP8 experts, holding a checkpoint's tensors as its loader would stack them."""
    from transformers.integrations import finegrained_fp8, moe

    tensors, config = Saved(name).tensors, transformers.AutoConfig.from_pretrained(FOLDER / name, **changes)
    module = finegrained_fp8.FP8Experts(config, block_size, scheme).requires_grad_(False)
    suffixes = {"": "weight", "_scale_inv": "weight_scale_inv" if block_size else "weight_scale"}
    for projection, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        for ending, suffix in (suffixes | ({} if block_size else {"_activation_scale": "input_scale"})).items():
            keys = [[f"{PREFIX}.{e}.{part}_proj.{suffix}" for part in parts] for e in range(config.num_experts)]
            stacked = torch.stack([torch.cat([torch.atleast_2d(tensors[key]) for key in row]) for row in keys])
            getattr(module, projection + ending).data = stacked.amax((1, 2)) if "input" in suffix else stacked
    return module, finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.get_interface("moe_ops", moe.grouped_mm_experts_forward)


@pytest.mark.parametrize(
    ("name", "block_size", "scheme"), [("fp8-block", (128, 128), "dynamic"), ("fp8-tensor-static", None, "static")]
)
@pytest.mark.parametrize("limit", [None, 1e6])
def test_fp8_experts_of_transformers(name, block_size, scheme, limit, device):
    module, forward = fp8_module(name, block_size, scheme)
    module.limit, case = limit, expected(name, device)
    inputs = module.to(device), case["hidden_states"], case["topk_ids"].long(), case["topk_weights"]
    torch.compiler.reset()
    for function in (forward, torch.compile(forward, fullgraph=True, backend="eager")):
        assert relative_error(function(*inputs), case["experts_output"]) < error_bound(name, device)
        assert "fused_experts" in operators(function, *inputs)
    experts, hidden, inner = module.down_proj.shape
    no_update = moe_ops.LoRA(
        torch.ones(experts, 1, inner, device=device), torch.zeros(experts, hidden, 1, device=device)
    )
    adapted = forward(*inputs, loras={"down_proj": no_update})
    assert relative_error(adapted, case["experts_output"]) < error_bound(name, device)


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_give_their_logits_with_packed_experts(name, device):
    model, report = hf.from_pretrained(FOLDER / name, dtype=torch.float32, device_map=device, output_loading_info=True)
    case = expected(name, device)
    assert not any(report.values())
    assert relative_error(logits(model, case["input_ids"]), case["logits"]) < error_bound(name, device)
    (experts,) = experts_of(model)
    on_disk = sum(tensor.nbytes for key, tensor in Saved(name).tensors.items() if key.startswith(PREFIX))
    assert sum(tensor.nbytes for tensor in (*experts.parameters(), *experts.buffers())) < 1.1 * on_disk


@pytest.mark.parametrize("name", ["gptq-v2-asym-act-order", "gpt-oss-mxfp4"])
def test_a_packed_model_is_an_ordinary_one(name, device, tmp_path):
    model, case = hf.from_pretrained(FOLDER / name), expected(name, device)
    assert model.dtype == getattr(torch, Saved(name).config["dtype"])
    cast = copy.deepcopy(model).to(device).half().to(torch.bfloat16)
    assert relative_error(logits(cast, case["input_ids"]), case["logits"]) < 0.03
    assert cast.generate(case["input_ids"], max_new_tokens=3, min_new_tokens=3).shape == (1, 9)
    wanted = logits(model.to(device, torch.float32))
    model.save_pretrained(tmp_path)
    assert logits(hf.from_pretrained(tmp_path, device_map=device)).equal(wanted)
    assert moe_ops.Experts.from_pretrained(tmp_path, PREFIX, experts=[1], tensor_parallel=(1, 2)).num_experts == 1
    assert_compiles_to_the_fused_operator(model, wanted)


@pytest.mark.parametrize("model_type", [*MODELS, "llama4_text"])
def test_unquantised_models_load_fused(model_type, tmp_path):
    model = tiny(model_type)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = hf.from_pretrained(tmp_path)
    assert "fused_moe" in operators(logits, loaded)
    assert relative_error(logits(loaded), logits(model)) < 1e-4


def load_plainly(folder, implementation="moe_ops", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation=implementation, **options)


@pytest.mark.parametrize("load", [load_plainly, hf.from_pretrained])
def test_fsdp_can_shard_transposed_weights(load, tmp_path):
    from torch.distributed import device_mesh, fsdp

    model = tiny("gpt_oss")
    model.save_pretrained(tmp_path)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = fsdp.fully_shard(load(tmp_path), mesh=device_mesh.init_device_mesh("cpu", (1,)))
        assert relative_error(logits(sharded), logits(model)) < 1e-4
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("model_type", "format"),
    [*zip([*MODELS, "llama4_text"], ["int4", "fp8", "int8-token", "mxfp4", "nvfp4", "int4-g32"], strict=True)],
)
def test_quantising_at_load(model_type, format, tmp_path):
    model = tiny(model_type)
    model.save_pretrained(tmp_path / "dense")
    for experts in experts_of(model):
        for w in (experts.gate_up_proj, experts.down_proj):
            rows = w.mT if model_type in ("gpt_oss", "llama4_text") else w
            rows.copy_(moe_ops.quantize(rows, format).dequantize())
    loaded = hf.from_pretrained(tmp_path / "dense", format)
    assert all(experts.down_proj.format.startswith(format) for experts in experts_of(loaded))
    assert relative_error(logits(loaded), logits(model)) < 1e-4
    loaded.save_pretrained(tmp_path / "packed")
    assert logits(hf.from_pretrained(tmp_path / "packed")).equal(logits(loaded))


def test_quantised_shared_experts_beside_an_unquantised_layer(tmp_path):
    model = tiny("deepseek_v3", num_hidden_layers=3)
    model.save_pretrained(tmp_path)
    tensors, real = load_file(tmp_path / "model.safetensors"), {}
    for key, w in tensors.copy().items():
        real[key] = w
        if re.search(r"(_proj|_mqa)\.weight", key) and ".2.mlp.experts" not in key:
            scale = w.abs().max() / 448
            tensors[key], tensors[f"{key}_scale"] = (w / scale).to(torch.float8_e4m3fn), scale
            real[key] = tensors[key].float() * scale
    saved = Saved("fp8-block")
    saved.tensors, saved.config = real, json.loads((tmp_path / "config.json").read_text())
    wanted = logits(
        transformers.AutoModelForCausalLM.from_pretrained(saved.write(tmp_path), experts_implementation="eager")
    )
    saved.tensors, saved.config["quantization_config"] = tensors, {"quant_method": "fp8"}
    loaded = hf.from_pretrained(saved.write(tmp_path))
    assert [type(experts.down_proj) for experts in experts_of(loaded)] == [moe_ops.QuantizedWeight, torch.nn.Parameter]
    assert relative_error(logits(loaded), wanted) < 1e-4


def test_device_map_weighs_the_packed_size(tmp_path):
    pytest.importorskip("accelerate")
    tiny("mixtral", intermediate_size=2048).save_pretrained(tmp_path)  # experts of 12.6 MB, or 2 MB in int4
    wanted = logits(hf.from_pretrained(tmp_path, "int4"))
    model = hf.from_pretrained(tmp_path, "int4", device_map="auto", max_memory={"cpu": "5MB"})
    assert logits(model).equal(wanted)


def test_config_files_as_editors_save_them(tmp_path):
    saved = Saved("awq")
    saved.files["generation_config.json"] = {"max_new_tokens": 11}
    folder = saved.write(tmp_path, shard_of=len)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    model = hf.from_pretrained(folder, use_cache=False)
    assert (model.generation_config.max_new_tokens, model.config.use_cache) == (11, False)
    assert logits(model).equal(logits(hf.from_pretrained(FOLDER / "awq")))


@pytest.mark.parametrize(
    "ending", ["2.up_proj.scales", "q_proj.qweight", "o_proj.qzeros", "mlp.gate.weight", "lm_head.weight"]
)
def test_a_missing_tensor_is_named(ending, tmp_path):
    saved = Saved("awq")
    del saved.tensors[next(key for key in saved.tensors if key.endswith(ending))]
    with pytest.raises(ValueError, match=f"no tensor .*{ending}"):
        hf.from_pretrained(saved.write(tmp_path))


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_missing_unquantised_expert_is_named(format, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    key, path = "model.layers.1.block_sparse_moe.experts.3.w3.weight", tmp_path / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != key}, path)
    with pytest.raises(ValueError, match=key):
        hf.from_pretrained(tmp_path, format)


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        ({"num_hidden_layers": 2}, {}, r"no tensor model\.layers\.1"),
        ({"moe_intermediate_size": 256}, {}, r"gate_up_proj must have shape \[4, 512, 256\]"),
        ({"vocab_size": 65}, {}, r"(embed_tokens|lm_head)\.weight must have shape"),
        ({"hidden_size": "wide"}, {}, r"config\.json"),
        ({"hidden_act": "SILU"}, {}, r"config\.json gives the name 'SILU'"),
        ({"rope_parameters": {"rope_type": "odd", "rope_theta": 1e4}}, {}, r"config\.json gives the name 'odd'"),
        ({"model_type": "novel", "architectures": ["NovelForCausalLM"]}, {}, "novel"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "hqq"),
        ({}, {"quantize": "int4"}, "quantised already"),
        ({"quantization_config": None}, {"quantize": "int3"}, "int3"),
        ({}, {"experts_implementation": "eager"}, "experts_implementation"),
        ({}, {"tp_plan": "auto"}, "tp_plan"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(config, options, complaint, tmp_path):
    saved = Saved("awq")
    saved.config |= config
    with pytest.raises(ValueError, match=complaint):
        hf.from_pretrained(saved.write(tmp_path), **options)


def test_lora_on_the_attention_of_a_4_bit_model_trains(device):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = hf.from_pretrained(FOLDER / "awq", dtype=torch.float32, device_map=device)
    dense = transformers.AutoModelForCausalLM.from_config(
        model.config.from_dict(Saved("awq").config | {"quantization_config": None})
    )
    state = {key: tensor for key, tensor in model.state_dict().items() if not re.search(r"\.(experts|packed)\.", key)}
    state |= {f"{name}.weight": m.dequantize() for name, m in model.named_modules() if hasattr(m, "packed")}
    for name in (f"{PREFIX}.gate_up_proj", f"{PREFIX}.down_proj"):
        state[name] = model.get_submodule(name).dequantize()
    dense.to(device, torch.float32).load_state_dict(state)
    dense.set_experts_implementation("eager")

    def losses(base):
        torch.manual_seed(0)
        lora = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
        optimizer = torch.optim.SGD([p for p in lora.parameters() if p.requires_grad], lr=0.1)
        for _ in range(4):
            loss = lora(IDS.to(device), labels=IDS.to(device)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    got = list(losses(model))
    assert got[-1] < got[0] - 0.1
    assert got == pytest.approx(list(losses(dense)), rel=1e-3)
