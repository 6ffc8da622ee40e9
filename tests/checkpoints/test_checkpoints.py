"""Experts.from_pretrained: the packers' own files, the other ways to store the same weights, and damage."""

import re
import zlib

import pytest
import torch
from saved import FOLDER, NAMES, PREFIX, Saved, error_bound, expected, relative_error

from moe_ops import Experts
from moe_ops.backends.cuda.extension import library
from moe_ops.contract import bind_experts
from moe_ops.functional import unwrap
from moe_ops.parallel.sharding import expert_subset, tensor_shard

FP8 = torch.float8_e4m3fn
ACT_ORDER = "gptq-v2-asym-act-order"


def load(name, **options):
    return Experts.from_pretrained(FOLDER / name, PREFIX, **options)


def run(experts, name, device="cpu", dtype=torch.float32):
    inputs = expected(name, device)
    return experts(inputs["hidden_states"].to(dtype), inputs["topk_weights"], inputs["topk_ids"])


def assert_same_weights(got, wanted):
    for name in ("w1", "w2"):
        assert getattr(got, name).dequantize().equal(getattr(wanted, name).dequantize())


def pack(fields, bits=4, dtype=torch.int32):
    """Pack the last axis into words, from the low bits up."""
    shifts = torch.arange(0, dtype.itemsize * 8, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(dtype)


def unpack(words, bits=4):
    return (words[..., None] >> torch.arange(0, 32, bits)).flatten(-2) & (2**bits - 1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_match_the_packers(name, dtype, device):
    out = run(load(name, device=device), name, device, dtype)
    bound = error_bound(name, device, 0.012 if dtype == torch.bfloat16 else 0)
    assert relative_error(out, expected(name, device)["experts_output"]) < bound


@pytest.mark.parametrize("name", NAMES)
def test_experts_take_the_bytes_that_they_take_on_disk(name):
    on_disk = sum(tensor.nbytes for key, tensor in Saved(name).tensors.items() if key.startswith(PREFIX))
    assert 0.9 < sum(tensor.nbytes for tensor in load(name).state_dict().values()) / on_disk < 1.07


@pytest.mark.parametrize("name", NAMES)
def test_the_cuda_kernels_take_what_is_loaded(name):
    """Triton would give the same outputs, so those alone would not tell."""
    experts, inputs = load(name), expected(name, "cpu")
    options = {"w1_bias": experts.w1_bias, "w2_bias": experts.w2_bias}
    w1, w2 = unwrap("w1", experts.w1, options), unwrap("w2", experts.w2, options)
    call = bind_experts(inputs["hidden_states"], w1, w2, inputs["topk_weights"], inputs["topk_ids"], **options)
    assert library().weight_problem(call.w1, call.hidden_size) == (
        "has its inputs reordered" if name == ACT_ORDER else None
    )
    assert library().weight_problem(call.w2, call.intermediate_size) is None


@pytest.mark.parametrize(
    ("name", "format", "extras"),
    [
        ("gptq-v1-sym", "int4-g128", []),
        ("gptq-int8", "int8-g64", []),
        (ACT_ORDER, "int4-g32", ["w1.zp", "w1.perm", "w2.zp"]),
        ("ct-int8-w8a8", "int8-token", []),
        ("ct-fp8-channel", "fp8-token", []),
        ("fp8-block", "fp8-b128x128-group", []),
        ("fp8-tensor-static", "fp8-static", ["w1.input_scale", "w2.input_scale"]),
    ],
)
def test_nothing_needless_is_kept(name, format, extras):
    experts = load(name)
    assert experts.w1.format == experts.w2.format == format
    assert [key for key, _ in experts.named_buffers() if not key.endswith((".values", ".scale"))] == extras


def test_static_input_scale_is_the_largest():
    tensors = Saved("fp8-tensor-static").tensors
    scales = [tensor for key, tensor in tensors.items() if re.search(r"experts.*down_proj.input_scale", key)]
    assert load("fp8-tensor-static").w2.input_scale == max(scales) > min(scales)


def respell(**spellings):
    def edit(saved):
        for old, new in spellings.items():
            saved.settings[new] = saved.settings.pop(old)

    return edit


def settings(*removed, **changes):
    def edit(saved):
        for key in removed:
            del saved.settings[key]
        saved.settings.update(changes)

    return edit


def weights(**changes):
    return lambda saved: saved.settings["config_groups"]["group_0"]["weights"].update(changes)


def config(**changes):
    return lambda saved: saved.config.update(changes)


def rename(old, new):
    return lambda saved: saved.rename(old, new)


def change(suffix, function):
    return lambda saved: saved.change(suffix, function)


def remove(suffix):
    return change(suffix, lambda tensor: None)


def add(suffix, tensor):
    return lambda saved: saved.tensors.update({f"{PREFIX}.{suffix}": tensor})


def beside(file):
    return lambda saved: saved.files.update({file: saved.config.pop("quantization_config")})


def old_modelopt(saved):
    del saved.config["quantization_config"]
    saved.files["hf_quant_config.json"] = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}


def in_text_config(saved):
    saved.config = {"model_type": "other", "text_config": saved.config}


def mixtral_names(saved):
    for old, new in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
        saved.rename(old, new)


def own_group(target):
    def edit(saved):
        groups = saved.settings["config_groups"]
        groups["experts"] = {**groups["group_0"], "targets": [target]}
        groups["group_0"] = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
        saved.settings["format"] = "mixed-precision"

    return edit


def in_stacks(separator=".", swap=False):
    """As one tensor for all experts, with gate and up joined."""

    def edit(saved):
        suffixes = [key.rpartition(".")[2] for key in saved.tensors if key.startswith(f"{PREFIX}.0.up_proj.")]
        for suffix in suffixes:
            experts = range(saved.config["num_experts"])
            gate, up, down = (
                torch.stack(
                    [torch.atleast_1d(saved.tensors.pop(f"{PREFIX}.{e}.{name}_proj.{suffix}")) for e in experts]
                )
                for name in ("gate", "up", "down")
            )
            joined = gate * torch.tensor([2, 1]) if suffix == "weight_shape" else torch.cat([gate, up], 1)
            ending = f".{suffix}" if separator == "." else f"_{suffix}".removeprefix("_weight")
            for name, tensor in (("gate_up_proj", joined), ("down_proj", down)):
                saved.tensors[f"{PREFIX}.{name}{ending}"] = tensor.mT if swap else tensor

    return edit


def repacked(dtype):
    def edit(saved):
        saved.change("qweight", lambda words: pack(unpack(words.T), 4, dtype).T)
        saved.change("qzeros", lambda words: pack(unpack(words), 4, dtype))

    return edit


def as_compressed_tensors(saved):
    """From GPTQ version 2, whose fields are the same, with matrices the other way round."""
    for key in [key for key in saved.tensors if key.endswith("qweight")]:
        words = saved.tensors[key]
        saved.tensors[key.replace("qweight", "weight_shape")] = torch.tensor([words.shape[1], 8 * len(words)])
    for old, new in (("qweight", "weight_packed"), ("qzeros", "weight_zero_point"), ("scales", "weight_scale")):
        saved.change(old, lambda tensor: tensor.T)
        saved.rename(old, new)
    saved.rename("g_idx", "weight_g_idx")
    arguments = {"num_bits": 4, "symmetric": False, "group_size": 32, "actorder": "group"}
    saved.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": {"targets": ["Linear"], "weights": arguments}},
    }


def as_method(**new):
    return config(quantization_config=new)


def ct_floats(format, **arguments):
    group = {"targets": ["Linear"], "weights": {"type": "float", **arguments}}
    return as_method(quant_method="compressed-tensors", format=format, config_groups={"a": group})


def edited(tmp_path, name, edits):
    saved = Saved(name)
    for edit in edits:
        edit(saved)
    return saved.write(tmp_path)


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        (
            "awq",
            [respell(bits="w_bit", group_size="q_group_size"), settings("quant_method"), beside("quant_config.json")],
        ),
        ("awq", [settings("version", format="GEMM"), beside("quantize_config.json")]),
        ("awq", [mixtral_names, in_text_config]),
        ("awq", [settings(iters=200, autoround_version="0.4", rotation=None), config(moe_router_softcap=30.0)]),
        ("awq", [settings("version", quant_method="auto-round", packing_format="auto_round:auto_awq", sym=False)]),
        (ACT_ORDER, [as_method(quant_method="auto-round", packing_format="auto_round:gptqmodel", group_size=32)]),
        ("ct-nvfp4", [as_method(quant_method="auto-round", bits=4, data_type="nv_fp", act_bits=4)]),
        ("ct-nvfp4", [in_stacks("_")]),
        ("fp8-block", [settings(quant_method="auto-round", packing_format="auto_round:fp8", bits=8, data_type="fp")]),
        ("ct-nvfp4", [lambda saved: saved.files.update({"quantize_config.json": {"method": "gptq", "sym": True}})]),
        ("ct-int8-asym", [remove("weight_shape"), in_stacks("_")]),
        ("modelopt-nvfp4", [as_method(quant_method="fp8", moe_quant_algo="NVFP4")]),
        (
            "gptq-int8",
            [respell(bits="wbits", group_size="q_group_size"), settings("quant_method", "checkpoint_format")],
        ),
        (
            "gptq-int8",
            [settings(bits=4, group_size=32, dynamic={r"-:.*attn": {}, r"+:.*experts": {"bits": 8, "group_size": 64}})],
        ),
        (
            "gptq-v1-sym",
            [settings("method", "quant_method", "format", "checkpoint_format"), beside("quantize_config.json")],
        ),
        ("gptq-v1-sym", [remove("g_idx"), repacked(torch.int16), settings(pack_dtype="int16")]),
        ("gptq-v1-sym", [repacked(torch.int64), change("scales", torch.Tensor.float)]),
        (
            ACT_ORDER,
            [settings("format", "checkpoint_format", "sym", version="gptq_v2", zero_point=True), repacked(torch.int8)],
        ),
        (ACT_ORDER, [as_compressed_tensors]),
        ("ct-int4-sym-g32", [weights(strategy=None, actorder="weight"), own_group(r"re:.*experts\.\d+\..*_proj$")]),
        ("ct-int4-sym-g32", [add("0.up_proj.weight_g_idx", torch.full((256,), -1))]),
        ("ct-int4-sym-g32", [in_stacks(), own_group("Qwen3MoeExperts")]),
        ("ct-int8-asym", [in_stacks()]),
        ("ct-int8-asym", [change("weight_zero_point", lambda words: (unpack(words.T, 8).T - 128).to(torch.int8))]),
        ("ct-int8-w8a8", [weights(strategy=None, group_size=-1), in_stacks()]),
        ("ct-nvfp4", [in_stacks()]),
        ("ct-fp8-channel", [as_method(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN")]),
        ("fp8-block", [settings("weight_block_size"), rename("weight_scale_inv", "scale")]),
        ("fp8-block", [in_stacks("_")]),
        ("fp8-block", [in_stacks("_", swap=True)]),
        ("fp8-block", [rename("_inv", ""), ct_floats("float-quantized", strategy="block", block_structure="128x128")]),
        (
            "fp8-block",
            [change("_inv", lambda s: s[:, None, :, None]), rename("_inv", ""), as_method(quant_algo="FP8_PB_WO")],
        ),
        ("fp8-tensor-static", [rename("input_scale", "activation_scale"), rename("weight_scale", "qscale_weight")]),
        ("fp8-tensor-static", [in_stacks()]),
        ("fp8-tensor-static", [as_method(quant_method="modelopt", quant_algo="FP8")]),
        ("fp8-tensor-static", [ct_floats("float-quantized")]),
        ("modelopt-nvfp4", [old_modelopt]),
        (
            "modelopt-nvfp4",
            [settings(quant_algo="MIXED_PRECISION", quantized_layers={PREFIX: {"quant_algo": "W4A16_NVFP4"}})],
        ),
    ],
)
def test_other_spellings_give_the_same_weights(name, edits, tmp_path):
    assert_same_weights(Experts.from_pretrained(edited(tmp_path, name, edits), PREFIX), load(name))


@pytest.mark.parametrize("suffix", ["weight_packed", "weight"])
@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu, torch.float32])
def test_mxfp4_under_other_methods(suffix, scale_dtype, tmp_path):
    saved = Saved("gpt-oss-mxfp4")
    saved.change("blocks", lambda blocks: blocks.flatten(2).view(torch.int8 if suffix == "weight" else torch.uint8))
    saved.change("scales", lambda s: s if scale_dtype == torch.uint8 else torch.exp2(s - 127.0).to(scale_dtype))
    saved.rename("_blocks", f".{suffix}")
    saved.rename("_scales", ".weight_scale")
    fp8 = as_method(quant_method="fp8", expert_dtype="fp4", weight_block_size=[128, 128])
    (fp8 if suffix == "weight" else ct_floats("mxfp4-pack-quantized", num_bits=4, group_size=32))(saved)
    assert_same_weights(Experts.from_pretrained(saved.write(tmp_path), PREFIX), load("gpt-oss-mxfp4"))


def synthetic(tmp_path, linear, settings, hidden=192, size=64, **config):
    """Two experts from `linear(name, rows, columns)`, which gives tensors and real weights. Returns w1 and w2 too."""
    torch.manual_seed(0)
    saved, real = Saved("awq"), {"gate": [], "up": [], "down": []}
    saved.tensors, saved.config = {}, {"quantization_config": settings, **config}
    for expert in range(2):
        for name, shape in (("gate", (size, hidden)), ("up", (size, hidden)), ("down", (hidden, size))):
            tensors, w = linear(name, *shape)
            saved.tensors |= {f"{PREFIX}.{expert}.{name}_proj.{suffix}": t for suffix, t in tensors.items()}
            real[name].append(w)
    gate, up, down = map(torch.stack, real.values())
    return saved.write(tmp_path), torch.cat([gate, up], 1), down


def gptq_linear(bits, group_sizes, store_zeros):
    def linear(name, rows, columns):
        group_of = torch.arange(columns) // group_sizes[name]
        codes, groups = torch.randint(2**bits, (columns, rows)), int(group_of[-1]) + 1
        zeros, scales = torch.randint(2**bits, (groups, rows)), torch.rand(groups, rows).half()
        zeros[0, :4] = torch.tensor([0, 2**bits - 1, 0, 0])
        tensors = {"qweight": pack(codes.T, bits).T, "qzeros": store_zeros(zeros), "scales": scales, "g_idx": group_of}
        return tensors, ((codes - zeros[group_of]) * scales[group_of].float()).T

    return linear


@pytest.mark.parametrize(("bits", "ones"), [(4, 0x11111111), (8, 0x01010101)])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("group_size", [64, 128, -1])  # w2 has one group; 128 leaves w1 a short one
def test_gptq_zero_points_at_both_ends(bits, ones, layout, group_size, tmp_path):
    sizes = dict.fromkeys(("gate", "up", "down"), group_size % 1000)
    linear = gptq_linear(bits, sizes, lambda zeros: pack(zeros, bits) - ones * (layout == "gptq"))
    method = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False, "checkpoint_format": layout}
    folder, w1, w2 = synthetic(tmp_path, linear, method)
    experts = Experts.from_pretrained(folder, PREFIX)
    assert experts.w1.dequantize().equal(w1) and experts.w2.dequantize().equal(w2)


def test_gptq_groups_may_differ_by_linear(tmp_path):
    dynamic = {r".*up_proj": {"group_size": 32}, r".*down_proj": {"group_size": -1}}
    method = {"quant_method": "gptq", "group_size": 64, "format": "gptq_v2", "dynamic": dynamic}
    folder, w1, w2 = synthetic(tmp_path, gptq_linear(4, {"gate": 64, "up": 32, "down": 64}, pack), method)
    experts = Experts.from_pretrained(folder, PREFIX)
    assert (experts.w1.format, experts.w2.format) == ("int4-g32", "int4")
    assert experts.w1.dequantize().equal(w1) and experts.w2.dequantize().equal(w2)


def test_gptq_zero_points_that_an_old_packer_lost_are_refused(tmp_path):
    def smear(zeros):
        fields = (zeros - 1).unflatten(1, (-1, 8))
        return pack(fields.masked_fill((fields < 0).cummax(2).values, 15).flatten(1))

    linear = gptq_linear(4, {"gate": 64, "up": 64, "down": 64}, smear)
    folder, *_ = synthetic(tmp_path, linear, {"quant_method": "gptq", "group_size": 64, "sym": False})
    with pytest.raises(ValueError, match=r"gate_proj\.qzeros must be packed again"):
        Experts.from_pretrained(folder, PREFIX)


@pytest.mark.parametrize(("size", "block_rows"), [(256, 128), (192, 64), (40, 8)])
@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_fp8_blocks_that_end_short(size, block_rows, scale_format, tmp_path):
    def linear(name, rows, columns):
        values, exponents = (
            torch.randn(rows, columns).to(FP8),
            torch.randint(-9, 0, (-(-rows // 128), -(-columns // 128))),
        )
        scale = exponents.exp2() if scale_format == "float" else (exponents + 127).to(torch.uint8)
        spread = torch.kron(exponents.exp2(), torch.ones(128, 128))[:rows, :columns]
        return {"weight": values, "weight_scale_inv": scale}, values.float() * spread

    method = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": scale_format}
    folder, w1, w2 = synthetic(tmp_path, linear, method, size=size)
    experts = Experts.from_pretrained(folder, PREFIX)
    assert (experts.w1.format, experts.w2.format) == (f"fp8-b{block_rows}x128-group", "fp8-b128x128-group")
    assert experts.w1.dequantize().equal(w1) and experts.w2.dequantize().equal(w2)


@pytest.mark.parametrize(
    ("names", "swap", "prefix"),
    [
        (("experts.gate_up_proj", "experts.down_proj"), False, "block.experts."),
        (("experts.gate_up_proj", "experts.down_proj"), True, "block"),
        (("input_linear.weight", "output_linear.weight"), False, "block"),
        (("input_linear.weight", "output_linear.weight"), False, "block.experts"),
    ],
)
@pytest.mark.parametrize("size", [8, 12, 16])  # at 8, w1 is square, and at 16, w2
def test_unquantised_stacks(names, swap, prefix, size, tmp_path):
    w1, w2, saved = torch.randn(3, 2 * size, 16), torch.randn(3, 16, size), Saved("awq")
    saved.config = {"hidden_act": "gelu_pytorch_tanh"}
    saved.tensors = {f"block.{name}": w.mT if swap else w for name, w in zip(names, (w1, w2), strict=True)}
    experts = Experts.from_pretrained(saved.write(tmp_path), prefix, dtype=torch.bfloat16)
    assert experts.activation == "gelu_tanh" and experts.w1.is_contiguous() and experts.w1.requires_grad
    assert experts.w1.equal(w1.bfloat16()) and experts.w2.equal(w2.bfloat16())


def test_experts_without_a_gate(tmp_path):
    def linear(name, rows, columns):
        w = torch.randn(rows, columns)
        return {} if name == "gate" else {"weight": w}, w

    folder, w1, w2 = synthetic(tmp_path, linear, None, mlp_hidden_act="relu2")
    experts = Experts.from_pretrained(folder, PREFIX)
    assert experts.activation == "relu2" and experts.w1.equal(w1[:, 64:]) and experts.w2.equal(w2)
    with pytest.raises(ValueError, match=r"no tensor .*gate"):
        Experts.from_pretrained(folder, PREFIX, activation="silu")


@pytest.mark.parametrize("name", NAMES)
def test_sharded_files(name, tmp_path):
    folder = Saved(name).write(tmp_path, shard_of=lambda key: zlib.crc32(key.encode()) % 3)
    assert_same_weights(Experts.from_pretrained(str(folder), PREFIX), load(name))


def test_a_hub_id_is_read_from_the_cache(tmp_path):
    repository = tmp_path / "models--some--model"
    (repository / "snapshots").mkdir(parents=True)
    Saved("awq").write(tmp_path).rename(repository / "snapshots" / ("0" * 40))
    options = {"revision": "0" * 40, "cache_dir": tmp_path, "local_files_only": True}
    assert_same_weights(Experts.from_pretrained("some/model", PREFIX, **options), load("awq"))


def test_a_subset_opens_only_its_own_files(tmp_path):
    folder = Saved(ACT_ORDER).write(tmp_path, shard_of=lambda key: "other" if ".experts.1." in key else "own")
    (folder / "model-other.safetensors").unlink()
    assert_same_weights(Experts.from_pretrained(folder, PREFIX, experts=[2, 0]), expert_subset(load(ACT_ORDER), [2, 0]))
    with pytest.raises(FileNotFoundError, match=r"model-other\.safetensors"):
        Experts.from_pretrained(folder, PREFIX)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("world_size", [2, 5])
def test_tensor_parallel_shards_equal_those_cut_in_memory(name, world_size):
    whole = load(name)
    shards = [load(name, tensor_parallel=(rank, world_size)) for rank in range(world_size)]
    for rank, shard in enumerate(shards):
        assert_same_weights(shard, tensor_shard(whole, rank, world_size))
    assert relative_error(sum(run(shard, name) for shard in shards), run(whole, name)) < 1e-5


def test_config_files_as_editors_save_them(tmp_path):
    saved = Saved("gptq-int8")
    beside("quantize_config.json")(saved)
    folder = saved.write(tmp_path, shard_of=len)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same_weights(Experts.from_pretrained(folder, PREFIX), load("gptq-int8"))


@pytest.mark.parametrize(
    "file", ["config.json", "quant_config.json", "model.safetensors.index.json", "model-0.safetensors"]
)
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: b"", lambda data: b"[]", lambda data: b"\xff" + data]
)
def test_damaged_files_are_named(file, damage, tmp_path):
    saved = Saved("awq")
    beside("quant_config.json")(saved)
    folder = saved.write(tmp_path, shard_of=lambda key: 0)
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ValueError, match=re.escape(file)):
        Experts.from_pretrained(folder, PREFIX)


@pytest.mark.parametrize("name", NAMES)
def test_every_needed_tensor_is_missed_by_name(name, tmp_path):
    saved = Saved(name)
    for key in [key for key in saved.tensors if re.search(r"experts\.(1\.up_proj|gate_up_proj)", key)]:
        is_optional = ("nvfp4" in name and "input" in key) or (key.endswith("g_idx") and name != ACT_ORDER)
        tensor = saved.tensors.pop(key)
        folder, saved.tensors[key] = saved.write(tmp_path), tensor
        if is_optional:
            assert_same_weights(Experts.from_pretrained(folder, PREFIX), load(name))
        else:
            with pytest.raises(ValueError, match=re.escape(key)):
                Experts.from_pretrained(folder, PREFIX)


@pytest.mark.parametrize(
    ("name", "edits", "complaint"),
    [
        ("awq", [settings(version="gemv")], "gemv"),
        ("awq", [settings(format="marlin")], "marlin"),
        ("awq", [settings(backend="llm-awq")], "llm-awq"),
        ("awq", [settings(bits=8)], "bits is 8"),
        ("awq", [settings(group_size=64)], r"gate_proj\.scales must have shape \[4, 128\]"),
        ("awq", [settings(group_size="big")], "config.json, group_size"),
        ("awq", [settings(quant_method="aqlm")], "aqlm"),
        ("awq", [config(quantization_config=None)], "no quantization_config"),
        ("awq", [config(quantization_config="awq")], "config.json is damaged"),
        ("awq", [settings(rotation="hadamard")], "rotation is 'hadamard'. moe_ops does not know"),
        ("awq", [config(expert_output_norm=True)], "expert_output_norm"),
        ("awq", [config(moe_swiglu_clip=[3.0, 3.0])], "moe_swiglu_clip"),
        ("awq", [add("0.gate_up_proj.weight", torch.ones(2, 2))], "gate_up_proj.weight fits no layout"),
        ("awq", [add("1000000000.up_proj.weight", torch.ones(2, 2))], "past the limit"),
        ("gptq-v1-sym", [settings(format="gptq_v2")], "another spelling of format"),
        ("gptq-v1-sym", [settings(dynamic={".*up_proj": {"adapter": {"rank": 8}}})], "adapter"),
        (ACT_ORDER, [settings(sym=True)], "qzeros must .* since sym is true"),
        ("ct-int8-asym", [weights(symmetric=True)], "weight_zero_point must hold only zeros"),
        ("ct-int4-sym-g32", [weights(sub_block_structure=[2, 2])], "sub_block_structure"),
        ("ct-int4-sym-g32", [settings(moe_sparsity_config={"method": "novice"})], "moe_sparsity_config"),
        ("fp8-block", [add("0.up_proj.weight_zero_point", torch.ones(1))], "weight_zero_point must hold only zeros"),
        ("fp8-block", [settings(weight_scale_semantics="log")], "weight_scale_semantics is 'log'"),
        ("fp8-block", [settings(weight_scale_method="block")], "weight_scale_semantics is missing"),
        ("fp8-block", [settings(fmt="e4m3fnuz")], "e4m3fnuz"),
        ("awq", [config(num_experts=5)], r"experts\.4\.gate_proj"),
        ("awq", [config(num_experts=3)], "has 4 experts, but config.json gives 3"),
        ("awq", [config(hidden_act="mish")], "mish"),
        ("awq", [config(swiglu_limit=10.0)], "swiglu_limit"),
        ("awq", [rename("layers.0", "layers.1")], r"no experts under .*layers\.0.*layers\.1"),
        ("awq", [add("1.down_proj.bias", torch.ones(256))], r"no tensor .*0\.down_proj\.bias"),
        ("gptq-v1-sym", [settings(bits=3)], "bits is 3"),
        ("gptq-v1-sym", [settings(bits=8)], "must have shape"),
        ("gptq-v1-sym", [settings(checkpoint_format="gptq_p")], "gptq_p"),
        ("gptq-v1-sym", [settings(is_marlin_format=True)], "marlin"),
        ("gptq-v1-sym", [change("2.up_proj.g_idx", torch.zeros_like)], r"2\.up_proj\.g_idx"),
        ("ct-int4-sym-g32", [weights(num_bits=2)], "num_bits is 2"),
        ("ct-int4-sym-g32", [settings(config_groups=[])], "config.json, a setting"),
        ("ct-int4-sym-g32", [settings(sparsity_config={"format": "sparse-24-bitmask"})], "sparsity_config"),
        ("ct-int4-sym-g32", [settings(transform_config={"apply": [{"location": "input"}]})], "transform_config"),
        ("ct-int4-sym-g32", [settings(format="marlin-24")], "marlin-24"),
        ("ct-fp8-channel", [change("weight", lambda w: w.view(torch.float8_e5m2))], "float8_e5m2"),
        ("ct-fp8-channel", [change("weight_scale", lambda scale: scale[:64])], "weight_scale must have 1 or 128"),
        ("fp8-block", [settings(weight_block_size=[64, 64])], r"weight_scale_inv must have shape \[2, 4\]"),
        ("fp8-block", [change("1.up_proj.weight", torch.Tensor.float)], r"1\.up_proj\.weight_scale_inv is no part"),
        ("fp8-block", [change("2.up_proj.weight", lambda w: w[:64])], r"2\.up_proj is .* \[64, 256\]"),
        ("modelopt-nvfp4", [settings(quant_algo="NVFP4_AWQ")], "NVFP4_AWQ"),
        ("modelopt-nvfp4", [add("0.up_proj.pre_quant_scale", torch.ones(256))], "pre_quant_scale"),
        ("gpt-oss-mxfp4", [change("down_proj_scales", lambda scales: scales[:3])], "down_proj_scales must hold 4"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, edits, complaint, tmp_path):
    with pytest.raises(ValueError, match=complaint):
        Experts.from_pretrained(edited(tmp_path, name, edits), PREFIX)


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere has no config\.json"):
        Experts.from_pretrained(tmp_path / "nowhere", PREFIX)
    with pytest.raises(ValueError, match="experts must name"):
        load("awq", experts=[4])
    with pytest.raises(ValueError, match="rank must be"):
        load("awq", tensor_parallel=(2, 2))


@pytest.mark.parametrize("name", NAMES)
def test_torchs_default_dtype_and_device_change_nothing(name):
    """transformers sets both while it builds a model, which is when a layer's size is measured."""
    wanted = load(name)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            got = load(name)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_weights(got, wanted)
