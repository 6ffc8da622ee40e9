"""`expert_cache=` gives the resident model's results, within its budget."""

import copy
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers")
import tiny

import moe_ops.hf
from moe_ops import CachedExperts
from moe_ops.hf import caching

MODELS = {
    "qwen3": lambda: tiny.qwen3(num_experts=8),
    "gpt_oss": lambda: tiny.gpt_oss(hidden_size=64, intermediate_size=96, num_local_experts=8, num_experts_per_tok=2),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, build in MODELS.items():
        build().save_pretrained(root / name)
    return root


def caches_of(model):
    return [module for module in model.modules() if isinstance(module, CachedExperts)]


def experts_bytes(model):
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if ".experts." in name)


@torch.no_grad()
def logits(model):
    return model(torch.tensor([tiny.TOKENS], device=model.device), use_cache=False).logits


@pytest.mark.parametrize("quantize", [None, "int4-g32"])
@pytest.mark.parametrize("name", MODELS)
def test_the_resident_models_results_and_state(folders, name, quantize, device, tmp_path):
    resident = moe_ops.hf.from_pretrained(folders / name, quantize, device_map=device)
    budget = experts_bytes(resident) // 2
    model = moe_ops.hf.from_pretrained(folders / name, quantize, device_map=device, expert_cache=f"{budget / 1024}KiB")
    caches = caches_of(model.to(device))
    assert [cached.capacity for cached in caches] == [4, 4]
    assert sum(cached.capacity * cached.expert_nbytes for cached in caches) <= budget
    assert all(tensor.is_cpu for key, tensor in model.state_dict().items() if ".experts." in key)
    torch.testing.assert_close(logits(model), logits(resident), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), resident.state_dict(), check_device=False, rtol=0, atol=0)
    assert all(cached.misses for cached in caches)

    for key, tensor in resident.state_dict().items():
        if key.endswith(("experts.down_proj", "experts.down_proj.scale")):
            tensor.neg_()
    model = copy.deepcopy(model)
    logits(model)
    model.load_state_dict(resident.state_dict())
    model.save_pretrained(tmp_path)
    for loaded in (model, moe_ops.hf.from_pretrained(tmp_path, device_map=device)):
        torch.testing.assert_close(logits(loaded), logits(resident), rtol=1e-4, atol=1e-4)


def test_generating_after_capture(folders, device):
    options = {"device_map": device, "dtype": torch.float16 if device == "cuda" else None}
    model = moe_ops.hf.from_pretrained(folders / "qwen3", "int4-g32", expert_cache=80_000, **options)
    prompt = torch.tensor([tiny.TOKENS], device=device)
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(prompt, **options)
    moe_ops.hf.capture(model)
    model.generate(prompt, **options)
    cached = caches_of(model)[0]
    cached.clear()
    cached.reset_counts()
    got = model.generate(prompt, **options)
    torch.testing.assert_close(got.logits[:2], wanted.logits[:2], rtol=0.03, atol=0.03)
    assert cached.hits + cached.misses >= 2 * 6


def test_what_is_needed_is_named(folders, monkeypatch):
    def load(budget, **options):
        return moe_ops.hf.from_pretrained(folders / "qwen3", expert_cache=budget, **options)

    with pytest.raises(ValueError, match="needs at least 393,216: a token's 2 experts in each of 2 layers"):
        load("300KB", device_map="cpu")
    for budget in ("lots", 0.5, -1, True):
        with pytest.raises(ValueError, match="expert_cache must be a number of bytes"):
            load(budget)
    monkeypatch.setattr(caching.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(RuntimeError, match="needs 1,572,864 bytes of host memory"):
        load("1GiB", device_map="cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        load("1GiB")


def test_an_adapter_for_cached_experts_is_refused(folders):
    peft = pytest.importorskip("peft")
    model = moe_ops.hf.from_pretrained(folders / "qwen3", device_map="cpu", expert_cache="1MiB")
    with pytest.raises(ValueError, match="has a LoRA for"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], target_parameters=["experts.down_proj"]))
