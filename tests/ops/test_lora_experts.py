"""`lora_experts` against the oracle on merged weights, with its gradients."""

import math

import gradient_oracle
import pytest
import torch
from reference import ACTIVATIONS, BF16, FP16, FP32, TOLERANCES, Backend, assert_same_bits, capture, make_case
from torch.utils.flop_counter import FlopCounterMode

import moe_ops
from moe_ops import LoRA
from moe_ops.contract import ops

CPU = Backend("auto", "cpu")
SCALE = 0.7


def random_loras(case, ranks=(3, 5)):
    """Updates of about the size of the weights, in float32, and with `b` strided as PEFT holds it."""
    generator = torch.Generator().manual_seed(2)
    loras = []
    for weight, rank in zip((case.w1, case.w2), ranks, strict=True):
        experts, outputs, inputs = weight.shape
        a = torch.randn(experts, rank, inputs, generator=generator) / math.sqrt(inputs)
        b = torch.randn(outputs, rank, experts, generator=generator).permute(2, 0, 1) / math.sqrt(max(rank, 1))
        wide = torch.promote_types(case.x.dtype, FP32)
        loras.append(LoRA(*(factor.to(case.x).to(wide) for factor in (a, b)), SCALE) if rank else None)
    return loras


def run(case, loras, **options):
    return moe_ops.lora_experts(*case.arguments, *loras, backend=case.backend.name, **case.options, **options)


def merged(case, loras):
    updates = [0 if lora is None else lora.scale * lora.b.double() @ lora.a.double() for lora in loras]
    return case.replace(real=tuple(real.double() + update for real, update in zip(case.real, updates, strict=True)))


def check(case, loras, tolerance=None):
    """The result, and every gradient. That of a factor follows from that of the merged weight."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in gradient_oracle.trainable(case).items()}
    factors = {}
    for name, lora in zip(("w1", "w2"), loras, strict=True):
        if lora is not None:
            factors |= {f"{name}_a": lora.a.requires_grad_(), f"{name}_b": lora.b.requires_grad_()}
    out = run(case.replace(**leaves), loras)
    leaves |= factors
    got = dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), gradient_oracle.upstream(out)), strict=True))

    with torch.no_grad():
        twin = merged(case, loras)
        twin.check(out)
        assert_same_bits(run(case, loras), out)
    expected = gradient_oracle.expected_gradients(twin)
    for name, lora in zip(("w1", "w2"), loras, strict=True):
        if lora is not None:
            expected[f"{name}_a"] = lora.scale * lora.b.double().mT @ expected[name]
            expected[f"{name}_b"] = lora.scale * expected[name] @ lora.a.double().mT
    gradient_oracle.assert_gradients_close(got, expected, tolerance or 4 * TOLERANCES[case.x.dtype])


def layer(backend, format="dense", dtype=BF16, **options):
    """With an idle expert and skipped slots, and on a GPU with several tiles of rows and of columns."""
    sizes = {"tokens": 300, "hidden": 288, "intermediate": 160} if backend.device == "cuda" else {"tokens": 6}
    case = make_case(backend, format, dtype, **sizes | {"experts": 3} | options)
    case.ids[case.ids == 1] = -1
    return case


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp", "mxfp4", "fp8-b128x128"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_any_base(backend, format, dtype):
    if backend == ("triton", "cpu") and (format == "dense") != (dtype == FP16):
        pytest.skip("the interpreter is slow, and the steps do not depend on the format")
    case = layer(backend, format, dtype)
    check(case, random_loras(case))


@pytest.mark.parametrize("format", ["fp8-static", "fp8-b128x128-group", "int8-token", "int4-g32+zp+perm"])
def test_bases_with_8_bit_activations_or_an_order(general_backend, format):
    case = layer(general_backend, format)
    loras = random_loras(case)
    merged(case, loras).check(run(case, loras))


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_with_biases_and_a_map(general_backend, activation, on_input):
    if general_backend.name != "torch" and on_input and activation not in ("silu", "relu2", "swigluoai"):
        pytest.skip("one of each layout is enough")
    options = {"activation": activation, "apply_router_weight_on_input": on_input, "swiglu_limit": 1.5}
    case = layer(general_backend, dtype=FP32, hidden=40, intermediate=35, bias=True, **options)
    case = case.replace(expert_map=torch.tensor([2, 1, 0], device=case.x.device))
    check(case, random_loras(case))


@pytest.mark.parametrize("ranks", [(1, 0), (0, 16), (0, 0), (64, 40), (70, 130)], ids=str)
def test_any_rank_on_either_weight(general_backend, ranks):
    case = layer(general_backend, bias=True, interleaved=True)
    check(case, random_loras(case, ranks))


def test_a_crowded_expert(general_backend):
    case = make_case(general_backend, tokens=70 if general_backend.device == "cpu" else 5000, experts=2, top_k=1)
    case.ids[3:] = 1
    check(case, random_loras(case))


def test_chunks_and_batches_change_no_bit_of_an_invariant_call(backend):
    if backend.name == "streaming":
        pytest.skip("it has no invariant form")
    case = layer(backend, "int4-g32", batch_invariant=True)
    loras = random_loras(case)
    expected = run(case, loras)
    assert_same_bits(run(case, loras, chunk_size=len(case.x) // 2 + 1), expected)
    assert_same_bits(run(case.first(1), loras), expected[:1])


def test_an_expert_that_overflows_float16_before_its_weight(backend):
    case = layer(backend, dtype=FP16)
    case = case.replace(w2=case.w2 * 2**16, weights=case.weights / 2**8, real=(case.w1, case.w2.double() * 2**16))
    loras = random_loras(case)
    merged(case, loras).check(run(case, loras))


def test_no_tokens_and_no_experts():
    case = make_case(CPU)
    for empty in (case.first(0), case.replace(expert_map=case.ids.new_empty(0))):
        loras = random_loras(case)
        out = run(empty, [LoRA(loras[0].a.requires_grad_(), loras[0].b), None])
        assert out.shape == empty.x.shape and not out.any()
        assert not torch.autograd.grad(out.sum(), loras[0].a)[0].any()


def test_wrong_factors_are_named():
    case = make_case(CPU)
    first, second = random_loras(case)
    with pytest.raises(ValueError, match="w2_lora_b"):
        run(case, [first, second._replace(b=second.b[..., 1:])])
    with pytest.raises(ValueError, match="w1_lora_a"):
        run(case, [second, None])
    with pytest.raises(ValueError, match="w1_lora_a and w1_lora_b"):
        ops.lora_experts(case.x, [case.w1], [case.w2], case.weights, case.ids, first.a)


def test_autocast(device):
    case = layer(Backend("auto", device), "int4-g32")
    loras = random_loras(case)
    with torch.autocast(device, BF16):
        assert_same_bits(run(case.replace(x=case.x.float()), loras), run(case, loras))


def test_flops_count_the_thin_gemms():
    case = make_case(CPU)
    with FlopCounterMode(display=False) as counter:
        run(case, random_loras(case))
    assert counter.get_total_flops() == 2 * 10 * (3 * 64 * 32 + 3 * (64 + 64) + 5 * (32 + 64))


def test_opcheck_and_compile(device):
    case = layer(Backend("auto", device), "int4-g32+zp")
    loras = random_loras(case)
    factors = [factor.requires_grad_() for lora in loras for factor in lora[:2]]

    def step(function):
        out = function(case, loras)
        return out, *torch.autograd.grad(out, factors, out.detach())

    backend = "inductor" if device == "cuda" else "aot_eager"
    for got, expected in zip(step(torch.compile(run, fullgraph=True, backend=backend)), step(run), strict=True):
        assert_same_bits(got, expected)
    weights = [weight.record().tensors() for weight in (case.w1, case.w2)]
    arguments = case.x, *weights, case.weights, case.ids, *(f.detach().to(BF16).requires_grad_() for f in factors)
    formats = {"w1_format": case.w1.format, "w2_format": case.w2.format}
    torch.library.opcheck(ops.lora_experts.default, arguments, formats)


@pytest.mark.gpu
def test_a_graph_follows_new_routing_and_new_factors():
    case = layer(Backend("auto", "cuda"), "int4-g32+zp")
    loras = random_loras(case)
    graph, out = capture(lambda: run(case, loras))
    case.ids.fill_(1)
    loras[1].b.mul_(-2)
    graph.replay()
    merged(case, loras).check(out)
