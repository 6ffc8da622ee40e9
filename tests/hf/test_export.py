"""`hf.export`, read back by moe_ops, by compressed-tensors, and by transformers in a process of its own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from tiny import assert_same, logits

import moe_ops.hf
from moe_ops import QuantizedWeight, quantize
from moe_ops.checkpoints.compressing import Projection, choose_schemes, compress
from moe_ops.hf.layout import find_experts

pytestmark = pytest.mark.filterwarnings("ignore:transformers cannot read")

SIZES = dict(hidden_size=64, intermediate_size=64, num_local_experts=4, num_experts_per_tok=2, num_key_value_heads=2)
MODELS = {
    "qwen3": tiny.qwen3,
    "mixtral": lambda: tiny.build("mixtral", **SIZES),
    "granite": lambda: tiny.build("granitemoe", tie_word_embeddings=True, **SIZES),
    "gpt_oss": lambda: tiny.build("gpt_oss", head_dim=32, **SIZES),
    "llama4": lambda: tiny.build("llama4_text", head_dim=32, intermediate_size_mlp=64, **SIZES),
    "deepseek_v3": lambda: tiny.deepseek_v3(hidden_size=64, moe_intermediate_size=32, n_routed_experts=8),
}
# Run without moe_ops. The registration is the one that docs/formats.md gives for Granite.
READER = """
import sys, torch, transformers
from transformers import conversion_mapping as mapping
sys.modules["moe_ops"] = None
results = {}
for folder in sys.argv[3:]:
    options = {}
    if folder.endswith("registered"):
        steps = mapping.get_checkpoint_conversion_mapping("granitemoe")
        steps += mapping.get_checkpoint_conversion_mapping("mixtral")[1:]
        mapping.register_checkpoint_conversion_mapping("granitemoe", steps, overwrite=True)
        options["config"] = transformers.AutoConfig.from_pretrained(folder, transformers_weights=None)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        results[folder] = model(torch.tensor([eval(sys.argv[2])])).logits.detach()
    except Exception as error:
        results[folder] = str(error)
torch.save(results, sys.argv[1])
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")

    def load(name, format):
        if not (root / name).exists():
            model = MODELS[name]()
            for key, parameter in model.named_parameters():
                if key.endswith("proj_bias"):
                    parameter.data.normal_(std=0.1)
                if key.endswith("experts.down_proj"):
                    parameter.data[0, 0] *= 1e-30  # Granite has such dead rows
            model.save_pretrained(root / name)
        return moe_ops.hf.from_pretrained(root / name, quantize=format)

    return load


def stacks(model):
    return [module.dequantize() for module in model.modules() if isinstance(module, QuantizedWeight)]


def assert_exports_whole(model, folder):
    moe_ops.hf.export(model, folder)
    again = moe_ops.hf.from_pretrained(folder)
    torch.testing.assert_close(stacks(again), stacks(model), rtol=0, atol=0)
    assert_same(logits(again), logits(model), 1e-5)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("qwen3", format) for format in ("int4", "int8-token", "fp8", "fp8-token", "mxfp4", "nvfp4")),
        *((name, "int4-g32") for name in MODELS if name != "qwen3"),
        ("gpt_oss", "fp8"),
    ],
)
def test_an_export_holds_the_same_weights(name, format, load, tmp_path):
    assert_exports_whole(load(name, format), tmp_path / "new" / "folder")


@pytest.mark.parametrize("name", ["awq", "ct-nvfp4", "fp8-tensor-static", "gpt-oss-mxfp4", "gptq-int8"])
def test_other_tools_checkpoints_convert(name, tmp_path):
    fixture = next(Path(__file__).parents[1].rglob(f"{name}/config.json")).parent
    assert_exports_whole(moe_ops.hf.from_pretrained(fixture, dtype=torch.float32), tmp_path)


def with_packed_attention(model, format):
    for layer in model.model.layers:
        for name in ("q_proj", "o_proj"):
            linear = getattr(layer.self_attn, name)
            setattr(layer.self_attn, name, moe_ops.Linear(quantize(linear.weight[None], format), linear.bias))
    return model


def test_packed_linears_stay_packed(load, tmp_path):
    assert_exports_whole(with_packed_attention(load("gpt_oss", "mxfp4"), "int8-g32"), tmp_path)


def test_experts_behind_a_cache_export(load, tmp_path):
    model = load("gpt_oss", "int8")
    moe_ops.hf.export(
        moe_ops.hf.from_pretrained(model.name_or_path, "int8", expert_cache="1MB", device_map="cpu"), tmp_path
    )
    assert_same(logits(moe_ops.hf.from_pretrained(tmp_path)), logits(model), 1e-5)


def test_layers_and_projections_may_differ_in_format(load, tmp_path):
    model = load("mixtral", "int4")
    first, second = find_experts(model).values()
    first.down_proj = quantize(first.down_proj.dequantize(), "fp8-token")
    second.gate_up_proj = quantize(second.gate_up_proj.dequantize(), "nvfp4")
    dense = torch.nn.Parameter(second.down_proj.dequantize())
    del second.down_proj
    second.down_proj = dense
    assert_exports_whole(model, tmp_path)


@pytest.mark.parametrize("rows", [slice(None), slice(100, None), slice(1, None, 2)], ids=["whole", "half", "odd"])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {}),
        ("int4-g32-sym", {}),
        ("int4", {"group_size": -1}),
        ("int8", {}),
        ("int8-g64", {"zero_point": True}),
        ("int8-token", {}),
        ("fp8", {}),
        ("fp8", {"group_size": -1}),
        ("fp8-b1x32-token", {}),
        ("fp8-tensor", {"per_tensor": True}),
        ("fp8-static", {"per_tensor": True, "input_scale": 0.1}),
        ("mxfp4", {}),
        ("nvfp4", {}),
    ],
)
def test_compressed_tensors_decompresses_our_weights(format, options, rows):
    """No group or block divides the 200 rows or the 160 columns."""
    library = pytest.importorskip("compressed_tensors")
    generator = torch.Generator().manual_seed(0)
    w = torch.randn(2, 200, 160, generator=generator) * torch.rand(2, 200, 1, generator=generator)
    weight = quantize(w, format, **options)
    (scheme,) = choose_schemes([Projection("w", weight, [rows])])
    tensors = {key.removeprefix("w."): tensor for key, tensor in compress("w", weight, 1, rows, scheme).items()}
    if scheme.format.is_integer:  # it computes in the scales' dtype
        tensors["weight_scale"] = tensors["weight_scale"].float()
    theirs = library.quantization.QuantizationScheme(**scheme.config_group(["Linear"]))
    got = library.compressors.BaseCompressor.get_value_from_registry(theirs.format).decompress(tensors, theirs)[
        "weight"
    ]
    tolerance = 2**-7 if got.dtype == torch.bfloat16 else 0
    torch.testing.assert_close(got.float(), weight.dequantize()[1, rows], rtol=tolerance, atol=0)


def test_transformers_gives_our_logits_or_an_error(load, tmp_path):
    pytest.importorskip("compressed_tensors")
    # It dequantises floats to bfloat16, whatever the model's dtype. None is an error.
    cases = {
        "qwen3 int4-sym": 1e-5,
        "mixtral int8": 1e-5,
        "deepseek_v3 int4-g32-sym": 1e-5,
        "qwen3 fp8-token": 0.02,
        "qwen3 mxfp4": 0.02,
        "mixtral int4-sym attention": 1e-5,
        "llama4 int4": 1e-5,
        "qwen3 int4": None,
        "qwen3 nvfp4": None,
        "qwen3 int8-token": None,
        "gpt_oss int8": None,
        "granite int4-sym": None,
        "granite int4-sym registered": 1e-5,
    }
    wanted = {}
    for case in cases:
        model = load(*case.split()[:2])
        if case.endswith("attention"):
            with_packed_attention(model, "int4-g32")
        wanted[case] = logits(model)
        moe_ops.hf.export(model, tmp_path / case)
    subprocess.run([sys.executable, "-c", READER, "results.pt", str(tiny.TOKENS), *cases], cwd=tmp_path, check=True)
    for case, got in torch.load(tmp_path / "results.pt").items():
        assert isinstance(got, str) == (cases[case] is None), (case, got)
        if cases[case]:
            assert_same(got, wanted[case], cases[case])


def test_what_transformers_cannot_read_is_announced(load, tmp_path):
    with pytest.warns(UserWarning, match="zero points.*int4-sym"):
        moe_ops.hf.export(load("qwen3", "int4"), tmp_path)


def test_tokenizer_and_generation_files_go_along_and_other_files_stay(tmp_path):
    source, folder = tmp_path / "source", tmp_path / "folder"
    tiny.qwen3().save_pretrained(source)
    for name in ("tokenizer.json", "chat_template.jinja", "merges.txt", "optimizer.pt"):
        (source / name).write_text(name)
    folder.mkdir()
    (folder / "merges.txt").write_text("mine")
    model = moe_ops.hf.from_pretrained(source, quantize="int8")
    model.generation_config.max_new_tokens = 7
    moe_ops.hf.export(model, folder)
    texts = [(folder / name).read_text() for name in ("tokenizer.json", "chat_template.jinja", "merges.txt")]
    assert texts == ["tokenizer.json", "chat_template.jinja", "mine"] and not (folder / "optimizer.pt").exists()
    assert transformers.GenerationConfig.from_pretrained(folder).max_new_tokens == 7
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert index == {key: path.name for path in folder.glob("*.safetensors") for key in load_file(path)}
    with pytest.raises(FileExistsError, match="nothing is overwritten"):
        moe_ops.hf.export(model, source)


def test_a_model_outlives_its_source(tmp_path):
    tiny.qwen3().save_pretrained(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "source", quantization_config=moe_ops.hf.MoeOpsConfig("int4-sym")
    )
    shutil.rmtree(tmp_path / "source")
    with pytest.warns(UserWarning, match="no tokenizer"):
        assert_exports_whole(model, tmp_path / "folder")


def act_order(w):
    weight = quantize(w, "int4-g32")
    weight.perm = torch.arange(w.shape[2], dtype=torch.int32).flip(0).repeat(len(w), 1, 1)
    return weight


def faint_row(w):
    w[0, 0] *= 1e-9
    return quantize(w, "nvfp4")


@pytest.mark.parametrize(
    ("make", "complaint"),
    [(act_order, "act-order"), (faint_row, "global scales"), (lambda w: quantize(w[..., :40], "mxfp4"), "multiple of")],
)
def test_what_compressed_tensors_cannot_express_is_refused(make, complaint, load, tmp_path):
    model = load("qwen3", "int8")
    experts = model.model.layers[1].mlp.experts
    experts.gate_up_proj = make(experts.gate_up_proj.dequantize())
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.experts.*{complaint}"):
        moe_ops.hf.export(model, tmp_path / "folder")
    assert not any(tmp_path.iterdir())


def test_models_that_cannot_be_exported_are_refused(load, tmp_path):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(load("qwen3", "int8"), peft.LoraConfig(target_modules=["q_proj"]))
    offloaded = load("qwen3", "int8")
    offloaded.model.layers[1].to("meta")
    for model, complaint in ((tiny.qwen3(), "no packed weights"), (adapted, "adapters"), (offloaded, "offloaded")):
        with pytest.raises(ValueError, match=complaint):
            moe_ops.hf.export(model, tmp_path)
    assert_exports_whole(adapted.merge_and_unload(), tmp_path)
