"""PEFT's LoRA on the experts of a model from moe_ops.hf, against PEFT alone on the dequantised model."""

import copy
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import moe_ops
from moe_ops import hf

peft = pytest.importorskip("peft")
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
FORMAT = "int4-g32"
SIZES = dict(hidden_size=64, intermediate_size=32, num_local_experts=4, num_experts_per_tok=2, num_hidden_layers=1)
MODELS = {
    "qwen3_moe": lambda: tiny.qwen3(hidden_size=64, moe_intermediate_size=32),
    "mixtral": lambda: tiny.build("mixtral", num_key_value_heads=2, **SIZES),
    "gpt_oss": lambda: tiny.gpt_oss(**SIZES),
    "llama4_text": lambda: tiny.build(
        "llama4_text", num_key_value_heads=2, head_dim=32, intermediate_size_mlp=32, **SIZES | {"hidden_size": 96}
    ),
}


def load(folder, kind="qwen3_moe", format=FORMAT):
    """The model on moe_ops, and the plain one with the same values."""
    plain = MODELS[kind]()
    for name, parameter in plain.named_parameters():
        if name.endswith("_proj_bias"):
            parameter.data.normal_(std=0.1)
    plain.save_pretrained(folder / "base")
    ours = hf.from_pretrained(folder / "base", quantize=format)
    for name, stack in tiny.stacks(plain).items() if format else ():
        real = ours.get_submodule(name).dequantize()
        stack.copy_(real.mT if ours.get_submodule(name.rpartition(".")[0]).is_transposed else real)
    return ours, plain


def config(**options):
    usual = {"r": 3, "lora_alpha": 2, "target_modules": [], "target_parameters": EXPERTS, "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapt(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**options))


def loss_and_gradients(model):
    ids = torch.tensor([tiny.TOKENS], device=model.device)
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_trains_alike(ours, theirs, tolerance=1e-4):
    got, wanted = loss_and_gradients(ours), loss_and_gradients(theirs)
    assert got.keys() == wanted.keys() and len(got) > 1
    for name in wanted:
        tiny.assert_same(got[name].cpu(), wanted[name], tolerance)


@pytest.fixture
def never_merges(monkeypatch):
    """Fails if PEFT forms a weight's update for a model on moe_ops."""
    from moe_ops.hf.lora import ParamWrapper

    monkeypatch.setattr(ParamWrapper, "_activate_lora", lambda *_: pytest.fail("PEFT rebuilt the stack"))


@pytest.mark.parametrize("format", [FORMAT, None])
@pytest.mark.parametrize("kind", MODELS)
def test_losses_gradients_and_files_are_those_of_peft(kind, format, tmp_path, never_merges):
    ours, plain = load(tmp_path, kind, format)
    fresh, fresh_plain = copy.deepcopy(ours), copy.deepcopy(plain)
    ours, plain = adapt(ours), adapt(plain)
    assert_trains_alike(ours, plain)

    tiny.train(ours, torch.optim.SGD(ours.parameters(), lr=0.5), 1)
    ours.save_pretrained(tmp_path / "ours")
    plain.save_pretrained(tmp_path / "plain")
    tiny.assert_same(tiny.logits(peft.PeftModel.from_pretrained(fresh_plain, tmp_path / "ours")), tiny.logits(ours))
    tiny.assert_same(tiny.logits(peft.PeftModel.from_pretrained(fresh, tmp_path / "plain")), tiny.logits(plain))


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": EXPERTS[:1], "r": 1},
        {"target_parameters": EXPERTS[1:], "target_modules": ["q_proj"]},
        {"use_rslora": True, "rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 7}},
        {"target_parameters": None, "target_modules": ["gate_proj", "up_proj", "down_proj"]},
    ],
    ids=["gate and up", "down and attention", "rslora and patterns", "as modules"],
)
def test_options(options, tmp_path, never_merges):
    ours, plain = load(tmp_path)
    assert_trains_alike(adapt(ours, **options), adapt(plain, **options))


def test_a_gate_that_is_not_fused(tmp_path):
    models = load(tmp_path)
    for model in models:
        for layer in model.model.layers:
            layer.mlp.experts.act_fn = torch.nn.Tanh()
    assert_trains_alike(*map(adapt, models))


def test_act_order_keeps_the_checkpoints_order_of_units(tmp_path):
    """Reading folds the order of down's inputs into the rows of gate and up. An adapter knows nothing of that."""
    plain = MODELS["qwen3_moe"]()
    tensors, settings = tiny.saved(plain, tmp_path)
    for name, stack in tiny.stacks(plain).items():
        for expert, projection, weight in tiny.linears(name, stack):
            key = f"{name.rpartition('.')[0]}.{expert}.{projection}"
            order = torch.randperm(weight.shape[1])
            shuffled = weight[:, order]
            codes, scales = tiny.integers(shuffled, 16)
            weight[:, order] = shuffled
            del tensors[f"{key}.weight"]
            tensors[f"{key}.qweight"] = tiny.words(codes[:, order.argsort()]).T
            tensors[f"{key}.qzeros"] = tiny.words(torch.full_like(scales.T, 7))
            tensors[f"{key}.scales"] = scales.T
            tensors[f"{key}.g_idx"] = (order.argsort() // 16).int()
    settings["quantization_config"] = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 16,
        "desc_act": True,
        "sym": True,
    }
    ours = hf.from_pretrained(tiny.write(tmp_path / "gptq", tensors, settings), dtype=torch.float32)
    ours.save_pretrained(tmp_path / "again")
    assert_trains_alike(adapt(ours), adapt(plain))
    with pytest.raises(ValueError, match=r"act-order.*original checkpoint"):
        adapt(hf.from_pretrained(tmp_path / "again"))


def test_disabling_switching_and_stacking_adapters(tmp_path):
    models = [adapt(model) for model in load(tmp_path)]
    results = []
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("second", config(r=2, lora_alpha=9))
        with model.disable_adapter():
            found = [tiny.logits(model)]
        for active in (["default"], ["second"], ["default", "second"]):
            model.base_model.set_adapter(active)
            found.append(tiny.logits(model))
        results.append([*found, tiny.logits(model.unload())])
    for got, wanted in zip(*results, strict=True):
        tiny.assert_same(got, wanted)
    assert not torch.allclose(results[0][1], results[0][2], atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_and_autocast(reentrant, device, tmp_path):
    ours, plain = (adapt(model).train() for model in load(tmp_path))
    ours.to(device).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(ours, plain, 1e-3)
    wanted = loss_and_gradients(plain)["loss"]
    with torch.autocast(device, torch.bfloat16):
        got = loss_and_gradients(ours)
    tiny.assert_same(got["loss"].cpu(), wanted, 0.02)
    assert all(value.dtype == torch.float32 and value.any() for value in got.values())


def test_a_model_with_adapters_compiles(tmp_path):
    model = adapt(load(tmp_path, "mixtral")[0])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    tiny.assert_same(tiny.logits(compiled), tiny.logits(model))


def test_trainer_resumes(tmp_path):
    base = load(tmp_path, "mixtral")[0]
    rows = torch.randint(1, 64, (8, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]

    def train(resume=None):
        model = adapt(copy.deepcopy(base), init_lora_weights=True)
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[], **options)
        transformers.Trainer(model, arguments, train_dataset=data).train(resume)
        return tiny.logits(model.eval())

    whole = train()
    tiny.assert_same(train(str(tmp_path / "run/checkpoint-2")), whole, 1e-6)
    assert not torch.allclose(whole, tiny.logits(base), atol=1e-3)


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "int8-g32"), ("gpt_oss", "int8-g32"), ("mixtral", None)])
def test_merging(kind, format, tmp_path, recwarn):
    model = adapt(load(tmp_path, kind, format)[0])
    before = tiny.logits(model)
    model.merge_adapter()
    assert any("rounds them again" in str(warning.message) for warning in recwarn) == bool(format)
    tiny.assert_same(tiny.logits(model), before, 0.02)
    model.unmerge_adapter()
    tiny.assert_same(tiny.logits(model), before, 1e-5)

    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    loaded = hf.from_pretrained(tmp_path / "merged")
    assert isinstance(loaded.model.layers[0].mlp.experts.down_proj, moe_ops.QuantizedWeight) == bool(format)
    tiny.assert_same(tiny.logits(loaded), before, 0.02)


@pytest.mark.parametrize("format", ["int4", "int4-sym", "int8-token", "fp8", "fp8-token", "mxfp4", "nvfp4"])
def test_merging_keeps_the_format(format, tmp_path):
    model = load(tmp_path, "mixtral", format)[0]
    layout = {name: (t.shape, t.dtype) for name, t in model.state_dict().items()}
    with pytest.warns(UserWarning, match="rounds them again"):
        merged = adapt(model).merge_and_unload()
    assert {name: (t.shape, t.dtype) for name, t in merged.state_dict().items()} == layout


@pytest.mark.parametrize(
    "option", [{"lora_dropout": 0.1}, {"use_dora": True}, {"lora_bias": True}, {"init_lora_weights": "pissa"}], ids=str
)
def test_an_unsupported_option_is_refused_by_name(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        adapt(load(tmp_path, "mixtral")[0], **{"init_lora_weights": True} | option)


def test_the_example_learns_on_a_quantised_granite(tmp_path):
    from examples import lora

    tiny.build("granitemoe", num_key_value_heads=2, **SIZES).save_pretrained(tmp_path / "base")
    losses = lora.fine_tune(tmp_path / "base", [torch.tensor([tiny.TOKENS])] * 12, tmp_path / "adapter")
    assert losses[-1] < losses[0] - 0.05
    assert Path(tmp_path / "adapter/adapter_model.safetensors").exists()


def _train_on_ranks(rank, folder):
    """Both ranks see the same tokens, so the mean of their gradients is that of one process."""
    wanted = loss_and_gradients(adapt(hf.from_pretrained(folder / "base", quantize=FORMAT)))
    for is_sharded in (False, True):
        model = adapt(hf.from_pretrained(folder / "base", quantize=FORMAT))
        if is_sharded:
            for module in (*model.base_model.model.model.layers, model):
                fully_shard(module)
        wrapped = model if is_sharded else torch.nn.parallel.DistributedDataParallel(model)
        ids = torch.tensor([tiny.TOKENS])
        wrapped(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                tiny.assert_same(parameter.grad.full_tensor() if is_sharded else parameter.grad, wanted[name])


def test_ddp_and_fsdp2(tmp_path):
    MODELS["gpt_oss"]().save_pretrained(tmp_path / "base")
    tiny.spawn(_train_on_ranks, tmp_path, tmp_path)
