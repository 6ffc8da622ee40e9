"""Gradients with the rest of PyTorch: compilers, autocast and checkpointing, and what is refused."""

import runpy
from pathlib import Path

import pytest
import torch
from reference import BF16, FP8, FP32, Backend, assert_same_bits, capture, make_case
from torch.utils.checkpoint import checkpoint

import moe_ops
from moe_ops.contract import ops
from moe_ops.functional import unwrap


def make_layer(device, format="dense", dtype=FP32, **options):
    case = make_case(Backend("auto", device), format, dtype, tokens=20, bias=True, **options)
    return moe_ops.MoE(torch.eye(4, 64).to(case.x), case.module(), top_k=2).requires_grad_(), case.x


def step(function, layer, x):
    """The result, then the gradients of x and of the parameters."""
    x = x.clone().requires_grad_()
    layer.zero_grad()
    out = function(x)
    out.square().sum().backward()
    return [out.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp"])
def test_opcheck_fused_experts(device, format):
    case = make_case(Backend("auto", device), format, bias=True)
    options = {name: bias.requires_grad_() for name, bias in case.options.items()}
    w1, w2 = (unwrap(name, getattr(case, name).requires_grad_(), options) for name in ("w1", "w2"))
    arguments = case.x.requires_grad_(), w1, w2, case.weights.requires_grad_(), case.ids
    torch.library.opcheck(ops.fused_experts.default, arguments, options)


def test_opcheck_parts(device):
    case = make_case(Backend("auto", device))
    x, w, weights, y = (t.clone().requires_grad_() for t in (case.x, case.w1, case.weights, case.x.repeat(2, 1)))
    order, places, offsets = moe_ops.sort_tokens(case.ids, 4)
    torch.library.opcheck(ops.route.default, (x, 3), {"scoring": "sigmoid"})
    torch.library.opcheck(ops.grouped_mm.default, (x, w, offsets, order), {"top_k": 2})
    torch.library.opcheck(ops.combine.default, (y, places, weights))


@pytest.mark.parametrize(("format", "compiler"), [("dense", "inductor"), ("mxfp4", "aot_eager")])
def test_one_graph_trains_at_every_token_count(device, format, compiler):
    torch.compiler.reset()
    layer, x = make_layer(device, format, chunk_size=8)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 2, 20):
            torch.testing.assert_close(step(compiled, layer, x[:tokens]), step(layer, layer, x[:tokens]))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("format", ["dense", "int4-g32+fp32"])
def test_autocast_computes_in_16_bits_for_float32_parameters(device, format, is_compiled):
    torch.compiler.reset()
    layer, x = make_layer(device, format)
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    got = step(torch.autocast(device, BF16)(function), layer, x)
    assert [tensor.dtype for tensor in got] == [BF16] + [FP32] * (len(got) - 1)
    layer.to(BF16)
    expected = step(layer, layer, x.to(BF16))
    for found, wanted in zip(got, expected, strict=True):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_autocast_does_not_reach_inside_an_operator(device):
    case = make_case(Backend("auto", device), dtype=FP32)
    with torch.autocast(device, BF16):
        written, lowered = case.run(out=torch.empty_like(case.x)), case.run()
        product = moe_ops.grouped_mm(case.x, case.w1, torch.arange(5, dtype=torch.int32, device=device))
    assert_same_bits(written, case.run())
    assert_same_bits(lowered, case.replace(x=case.x.to(BF16), w1=case.w1.to(BF16), w2=case.w2.to(BF16)).run())
    assert product.dtype == BF16


@pytest.mark.parametrize("mode", ["reentrant", "plain", "compiled"])
def test_activation_checkpointing(device, mode):
    torch.compiler.reset()
    layer, x = make_layer(device)

    def function(x):
        return checkpoint(layer, x, use_reentrant=mode == "reentrant")

    if mode == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    # The reentrant form first runs without gradients, where the router is fused and rounds its last bit differently.
    torch.testing.assert_close(step(function, layer, x), step(layer, layer, x), rtol=1e-4, atol=1e-4)


def tiny_model(model_type):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("moe_ops.hf")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes, initializer_range=0.1, pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


@pytest.mark.parametrize(
    ("model_type", "mode"), [("mixtral", "compiled"), ("gpt_oss", "checkpointed"), ("granitemoe", "autocast")]
)
def test_a_transformers_model_gets_the_gradients_of_its_own_loop(device, model_type, mode):
    torch.compiler.reset()
    model, ids = tiny_model(model_type).to(device), torch.tensor([[5, 9, 33, 2, 60, 17, 41]], device=device)

    def gradients(function):
        with torch.autocast(device, BF16, enabled=mode == "autocast"):
            logits = function(ids, use_cache=False).logits
        return torch.autograd.grad(logits.float().square().mean(), list(model.parameters()))

    expected = gradients(model)
    model.set_experts_implementation("moe_ops")
    if mode == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    got = gradients(torch.compile(model, fullgraph=True, backend="aot_eager") if mode == "compiled" else model)
    for found, wanted in zip(got, expected, strict=True):
        assert (found - wanted).norm() <= (0.03 if mode == "autocast" else 1e-4) * wanted.norm() + 1e-7


def test_the_fine_tuning_example_follows_transformers(tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    fine_tune = runpy.run_path(Path(__file__).parents[2] / "examples/fine_tune.py")["fine_tune"]
    ours, theirs = (fine_tune(tmp_path, name, [torch.arange(9)[None]] * 3, 1) for name in ("moe_ops", "eager"))
    assert ours[-1] < ours[0] - 0.01 and ours == pytest.approx(theirs, rel=1e-4)


def test_only_the_pre_activations_are_added_to_the_arguments(device):
    case, saved = make_case(Backend("auto", device), hidden=96), []
    case.x.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.run()
    assert [t.shape for t in saved if not any(t is argument for argument in case.arguments)] == [(5 * 2, 2 * 32)]


def test_the_mutating_forms_refuse_gradients():
    case = make_case(Backend("auto", "cpu"))
    for name in ("x", "w2", "weights"):
        needy = case.replace(**{name: getattr(case, name).clone().requires_grad_()})
        with pytest.raises(RuntimeError, match="have no gradients"):
            ops.fused_experts_(*needy.arguments)
        with pytest.raises(RuntimeError, match="have no gradients"):
            needy.run(out=torch.empty_like(case.x))
    with pytest.raises(RuntimeError, match="have no gradients"):
        case.run(out=case.x.clone().requires_grad_())
    with torch.no_grad():
        case.check(needy.run(out=torch.empty_like(case.x)))


def test_backward_notices_an_input_that_was_overwritten():
    case = make_case(Backend("auto", "cpu"))
    out = case.replace(w1=case.w1.clone().requires_grad_()).run()
    ops.fused_experts_(*case.arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_double_backward_raises():
    case = make_case(Backend("auto", "cpu"))
    x, (order, places, offsets) = case.x.requires_grad_(), moe_ops.sort_tokens(case.ids, 4)
    for out in (
        case.run(),
        moe_ops.grouped_mm(x, case.w1, offsets, order, 2),
        moe_ops.combine(x, places, case.weights),
    ):
        (grad,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no double backward"):
            grad.sum().backward()


def test_quantised_data_is_frozen():
    case = make_case(Backend("auto", "cpu"))
    for name in ("w1", "w1_scale"):
        tensors = {"w1": case.w1.to(FP8), "w1_scale": torch.ones(4, 1, 64)}
        tensors[name].requires_grad_()
        with pytest.raises(RuntimeError, match=f"no gradient for {name},"):
            case.replace(**tensors, w1_format="fp8").run().sum().backward()


@pytest.mark.parametrize("format", ["dense", "int4-g128+zp", "fp8-b128x128-group"])
def test_a_sampler_and_a_trainer_agree_under_batch_invariant(device, format):
    tokens, dtype = (4096, BF16) if device == "cuda" else (70, FP32)
    sizes = {"tokens": tokens, "experts": 8, "hidden": 512, "intermediate": 256}
    case = make_case(Backend("auto", device), format, dtype, batch_invariant=True, **sizes)
    trained = case.replace(x=case.x.clone().requires_grad_()).run().detach()
    for count in (1, 7, 64, tokens):
        last = case.replace(x=case.x[-count:], weights=case.weights[-count:], ids=case.ids[-count:])
        assert_same_bits(last.run(), trained[-count:])


@pytest.mark.gpu
def test_a_training_step_replays_in_a_graph_with_the_same_bits():
    """A host sync would fail the capture."""
    layer, x = make_layer("cuda", dtype=BF16)
    graph, results = capture(lambda: step(layer, layer, x))
    x.copy_(x.roll(1, 1))
    graph.replay()
    assert_same_bits(results, step(layer, layer, x))


@pytest.mark.gpu
def test_the_streaming_kernel_declines_gradients():
    case = make_case(Backend("streaming", "cuda"))
    case.x.requires_grad_()
    with pytest.raises(ValueError, match="declines"):
        case.run()
