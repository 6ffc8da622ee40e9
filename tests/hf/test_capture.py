"""generate() after `capture` gives what it gave before.

Without a GPU a graph is imitated: the step's operators are recorded once and run again on the same tensors, so that
whatever a real graph would freeze is frozen here too.
"""

import copy
import pickle
import threading

import architectures
import pytest
import tiny
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_ops import hf
from moe_ops.hf import attention_kernels, decode_step, generation, norms

PADDED = {"input_ids": [[0, 0, 5, 9, 33], [2, 60, 17, 41, 7]], "attention_mask": [[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]}
SINGLE = {"input_ids": [tiny.TOKENS]}
SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_key_value_heads": 1, "num_experts_per_tok": 2}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MODELS = {
    "granitemoe": {"num_local_experts": 4, "attention_multiplier": 0.3, "logits_scaling": 0.5},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "sliding_window": 7},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"moe_intermediate_size": 32, "kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 2},
    "qwen3_next": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "head_dim": 32}
    | {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


def attend_plainly(query, keys, values, mask, sinks, scale):
    keys, values = (t.repeat_interleave(query.shape[1] // t.shape[1], 1).double() for t in (keys, values))
    scores = (query.double() @ keys.mT * scale).masked_fill(~mask, -torch.inf)
    extra = scores.new_full(scores.shape[1:2], -torch.inf) if sinks is None else sinks
    weights = torch.cat([scores, extra[:, None, None].expand(*scores.shape[:3], 1)], 3).softmax(3)[..., :-1]
    return (weights @ values).transpose(1, 2).contiguous().to(query.dtype)


@pytest.fixture
def counts(device, monkeypatch):
    """How many steps were captured and replayed."""
    counts = {"captured": 0, "replayed": 0}

    def imitate(step, device):
        with Tape() as tape:
            return tape.replay, step()

    def counting(step, device):
        replay, outputs = record(step, device)
        counts["captured"] += 1
        return lambda: (replay(), counts.update(replayed=counts["replayed"] + 1)), outputs

    record = decode_step.record if device == "cuda" else imitate
    monkeypatch.setattr(decode_step, "record", counting)
    monkeypatch.setattr(generation, "MIN_CAPACITY", 16)
    if device == "cpu":
        monkeypatch.setattr(generation, "can_replay_on", lambda device: True)
        monkeypatch.setattr(attention_kernels, "attend", attend_plainly)
    return counts


def pair(device, model_type=None, compile=False, **sizes):
    """A model after `capture`, and the same model without."""
    model = tiny.build(model_type, **SMALL | MODELS[model_type] | sizes) if model_type else tiny.qwen3(**SMALL | sizes)
    for name, parameter in model.to(device).requires_grad_(False).named_parameters():
        if "norm" in name or "sinks" in name:
            parameter.uniform_(0.5, 1.5)
    model.set_experts_implementation("moe_ops")
    model.generation_config.eos_token_id = None
    return hf.capture(copy.deepcopy(model), compile), model


def generate(model, inputs=SINGLE, **options):
    torch.manual_seed(1)
    tensors = {name: torch.tensor(value, device=model.device) for name, value in inputs.items()}
    usual = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True, "pad_token_id": 0}
    return model.generate(**tensors, **usual | options)


def cached(output):
    return [t for layer in output.past_key_values.layers for t in tree_leaves(vars(layer)) if torch.is_tensor(t)]


def assert_same_outputs(got, wanted):
    assert got.sequences.tolist() == wanted.sequences.tolist()
    torch.testing.assert_close(got.scores, wanted.scores, atol=2e-4, rtol=2e-4)
    assert type(got.past_key_values) is type(wanted.past_key_values)
    assert got.past_key_values.get_seq_length() == wanted.past_key_values.get_seq_length()
    torch.testing.assert_close(cached(got), cached(wanted), atol=2e-4, rtol=2e-4)


def assert_agree(models, inputs=SINGLE, **options):
    got, wanted = (generate(model, inputs, **options) for model in models)
    assert_same_outputs(got, wanted)
    return got, wanted


@pytest.mark.parametrize("model_type", MODELS)
def test_left_padded_sequences_outgrow_their_first_graph(model_type, device, counts):
    assert_agree(pair(device, model_type), PADDED, max_new_tokens=15)
    assert counts == {"captured": 2, "replayed": 14}


@pytest.mark.gpu
@pytest.mark.parametrize("name", architectures.NAMES)
def test_every_architecture(name):
    model = architectures.build(name).cuda()
    if not model.can_generate() or set(getattr(model.config, "layer_types", None) or ()) == {"linear_attention"}:
        pytest.skip("this tiny model cannot generate")
    model.set_experts_implementation("moe_ops")
    model.generation_config.eos_token_id = None
    wanted = generate(model, PADDED)
    assert_same_outputs(generate(hf.capture(model), PADDED), wanted)


@pytest.mark.parametrize("model_type", [None, "gpt_oss", "qwen3_next"])
def test_beams(model_type, device, counts):
    assert_agree(pair(device, model_type), PADDED, num_beams=2)
    assert counts == {"captured": 1, "replayed": 4}


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "repetition_penalty": 1.3},
        {"guidance_scale": 1.5},
        {"prompt_lookup_num_tokens": 2},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_of_decoding(options, device, counts):
    assert_agree(pair(device), **options)
    assert counts["replayed"] or "prompt_lookup_num_tokens" in options


def test_streamers_and_stopping_rules(device, counts):
    class Streamer(list):
        put = list.append

        def end(self):
            self[:] = [tokens.tolist() for tokens in self]

    models, streams = pair(device), (Streamer(), Streamer())
    stop = generate(models[1], PADDED).sequences[:, -3].tolist()
    got, wanted = (generate(m, PADDED, eos_token_id=stop, streamer=s) for m, s in zip(models, streams, strict=True))
    assert_same_outputs(got, wanted)
    assert streams[0] == streams[1] and got.sequences.shape[1] <= 8 and counts["replayed"]


@pytest.mark.parametrize("model_type", [None, "qwen3_next"])
def test_a_returned_cache_outlives_later_calls_and_can_be_continued(model_type, device, counts):
    models = pair(device, model_type)
    first = assert_agree(models)
    assert_agree(models, {"input_ids": [[7, 8, 9]]})
    assert counts["captured"] == 1
    assert_agree(models, PADDED)
    assert_same_outputs(*first)
    inputs = {"input_ids": first[0].sequences.tolist()}
    assert_same_outputs(
        *(generate(m, inputs, past_key_values=o.past_key_values) for m, o in zip(models, first, strict=True))
    )
    assert counts["replayed"] == 16


CHANGES = {
    "reloaded": lambda model: model.load_state_dict(tiny.qwen3(3, **SMALL).state_dict()),
    "assigned": lambda model: model.load_state_dict(tiny.qwen3(3, **SMALL).to(model.device).state_dict(), assign=True),
    "moved": lambda model: model.half().float(),
    "top_k": lambda model: setattr(model.model.layers[1].mlp.gate, "top_k", 1),
    "pruned": lambda model: setattr(model.model.layers[1], "mlp", torch.nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model(change, device, counts):
    models = pair(device)
    assert_agree(models)
    for model in models:
        CHANGES[change](model)
    assert_agree(models)
    assert counts == {"captured": 1 if change == "reloaded" else 2, "replayed": 8}


def test_inference_mode_then_none(device, counts):
    models = pair(device)
    with torch.inference_mode():
        assert_agree(models)
    assert_agree(models)
    assert counts["replayed"] == 8


def test_an_adapter_that_is_switched_off(device, counts):
    peft = pytest.importorskip("peft")
    models = []
    for model in pair(device):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)))
    hf.capture(models[0])
    adapted, _ = assert_agree(models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        plain, _ = assert_agree(models)
    assert counts["replayed"] == 8 and not adapted.scores[-1].allclose(plain.scores[-1])


def test_copies_are_captured_on_their_own(device, counts):
    captured, plain = pair(device)
    generate(captured)
    copies = copy.deepcopy(captured), pickle.loads(pickle.dumps(captured))
    captured.lm_head.weight.zero_()
    for model in copies:
        assert_agree((model, plain))
    assert counts["captured"] == 3


def test_another_thread_meanwhile(device, counts):
    (captured, plain), outputs = pair(device), []

    def meanwhile(ids, scores):
        thread = threading.Thread(target=lambda: outputs.append(generate(captured, PADDED, max_new_tokens=2)))
        thread.start()
        thread.join()
        return scores

    assert_same_outputs(generate(captured, logits_processor=[meanwhile]), generate(plain))
    assert_same_outputs(outputs[-1], generate(plain, PADDED, max_new_tokens=2))
    assert counts["replayed"] == 4


def test_hooks_are_called_for_every_token(device, counts, caplog):
    models, seen = pair(device), []
    assert_agree(models)
    models[0].model.layers[0].mlp.register_forward_hook(lambda *unused: seen.append(1))
    assert_agree(models)
    assert len(seen) == 5 and counts["replayed"] == 4 and "hooks" in caplog.text


@pytest.mark.parametrize("cause", ["loop", "dynamic rope", "hidden states", "static cache"])
def test_what_cannot_be_captured_runs_as_before(cause, device, counts):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    models = pair(device, **{"rope_parameters": rope, "max_position_embeddings": 8} if cause == "dynamic rope" else {})
    for model in models if cause == "loop" else ():
        model.set_experts_implementation("eager")
    options = {"cache_implementation": "static", "disable_compile": True} if cause == "static cache" else {}
    assert_agree(models, output_hidden_states=cause == "hidden states", **options)
    assert counts["captured"] == 0


def test_an_attention_function_of_the_users_is_kept(device, counts, monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    sdpa = functions["sdpa"]
    monkeypatch.setitem(functions, "negated", lambda *args, **options: (-sdpa(*args, **options)[0], None))
    models = pair(device)
    for model in models:
        model.set_attn_implementation("negated")
    assert_agree(models)
    assert counts["captured"] == 0


def test_the_cpu_runs_as_before():
    got, wanted = assert_agree(pair("cpu"))
    assert all(a.equal(b) for a, b in zip(got.scores, wanted.scores, strict=True))


def test_only_models_that_generate():
    with pytest.raises(TypeError, match="Qwen3MoeModel"):
        hf.capture(tiny.qwen3().model)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_compiled(device, counts):
    assert_agree(pair(device, compile=True), PADDED, max_new_tokens=15)
    assert counts == {"captured": 2, "replayed": 14}


@pytest.mark.parametrize(("capacity", "has_sinks"), [(100, True), (2200, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_kernel(capacity, has_sinks, dtype, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton is interpreted only where there is no GPU")
    torch.manual_seed(0)
    shapes = (2, 6, 1, 24), (2, 2, capacity, 24), (2, 2, capacity, 40)
    query, keys, values = (torch.randn(shape).to(device, dtype) for shape in shapes)
    mask = torch.rand(2, 1, 1, capacity, device=device) < 0.7
    mask[0, ..., :70] = mask[..., 128:2000] = False
    sinks = torch.randn(6).to(device, dtype) * 3 if has_sinks else None
    wanted = attend_plainly(query, keys, values, mask, sinks, 0.4)
    values.masked_fill_(~mask.mT, torch.nan)
    tiny.assert_same(
        attention_kernels.attend(query, keys, values, mask, sinks, 0.4), wanted, 10 * torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("model_type", MODELS)
def test_norms_are_recognised_and_others_are_kept(model_type):
    fused, plain = (model.bfloat16() for model in pair("cpu", model_type))
    fused.extra = torch.nn.LayerNorm(64, bias=False)
    norms.fuse_norms(fused)
    kept = {type(module).__name__ for module in fused.modules() if not isinstance(module, norms.FusedNorm)}
    assert {name for name in kept if "Norm" in name} - {"Qwen3NextRMSNormGated"} == {"LayerNorm"}
    x = torch.randn(5, 64).bfloat16()
    with torch.no_grad():
        assert fused.model.norm(x).equal(plain.model.norm(x))
