"""`fused_experts` against the oracle: every format, type, activation and option, on every back end."""

import pytest
import torch
from reference import (
    ACTIVATIONS,
    BF16,
    FAST_FORMATS,
    FORMATS,
    FP8,
    FP16,
    FP32,
    GENERAL_FORMATS,
    ONE_OF_EACH_KIND,
    Backend,
    assert_same_bits,
    make_case,
)

import moe_ops


def covering_design():
    """Every format meets every type, and activations rotate so that each meets every kind of code."""
    pairs = [(format, dtype) for format in FORMATS for dtype in (BF16, FP16, FP32)]
    for index, (format, dtype) in enumerate(pairs):
        activation = ACTIVATIONS[index % len(ACTIVATIONS)]
        yield pytest.param(format, dtype, activation, index, id=f"{format}-{str(dtype)[6:]}-{activation}")


@pytest.mark.parametrize(("format", "dtype", "activation", "index"), list(covering_design()))
def test_formats(general_backend, format, dtype, activation, index):
    tokens = 3 if index % 2 else 150 if general_backend.device == "cuda" else 9
    sizes = {"tokens": tokens, "experts": 2, "hidden": 160, "intermediate": 96}
    make_case(general_backend, format, dtype, activation=activation, bias=index % 4 < 2, **sizes).check()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("format", FAST_FORMATS)
def test_formats_in_cuda_kernels(cuda_backend, format, dtype):
    for index, activation in enumerate(ACTIVATIONS):
        sizes = {"tokens": 70, "hidden": 160 if index % 2 else 384, "intermediate": 96 if index % 2 else 256}
        case = make_case(cuda_backend, format, dtype, activation=activation, bias=index < 4, **sizes)
        for tokens in (1, 3, 70):
            case.first(tokens).check()


@pytest.mark.parametrize("format", ONE_OF_EACH_KIND)
def test_every_number_of_rows_for_an_expert(cuda_backend, format):
    """Tiles are 16 to 128 tokens wide, and an expert may need several."""
    rows = torch.tensor([1, 7, 8, 9, 16, 17, 0, 32, 33, 48, 63, 65, 80, 96, 97, 112, 128, 129, 300])
    ids = torch.repeat_interleave(rows)[torch.randperm(rows.sum(), generator=torch.Generator().manual_seed(0))]
    case = make_case(cuda_backend, format, tokens=len(ids), experts=len(rows), top_k=1, hidden=288, intermediate=160)
    case.replace(ids=ids[:, None].cuda()).check()


@pytest.mark.parametrize("format", ["dense", "int4-g128+zp", "fp8-b128x128-group", "mxfp4"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(2880, 1856), (2048, 1408), (1856, 192), (256, 2880)])
def test_real_widths_stay_on_cuda_kernels(cuda_backend, format, hidden, intermediate):
    case = make_case(cuda_backend, format, tokens=600, hidden=hidden, intermediate=intermediate)
    for tokens in (1, 2, 8, 33, 130, 600):
        case.first(tokens).check(rows=slice((tokens - 1) % 17 if tokens > 8 else 0, None, 17 if tokens > 8 else 1))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "fp8-b128x128-group", "fp8-token", "fp8-static", "int8-token"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(64, 2080), (4096, 2048), (14336, 64)])
def test_crowded_experts_give_the_bits_of_small_chunks(format, hidden, intermediate):
    """On a Hopper, pairs of blocks share these tiles. A wide layer's rows are sorted first; long rows go in bands."""
    rows = torch.tensor([1, 17, 0, 65, 257, 600, 9000, 60])  # the last are skipped
    ids = torch.repeat_interleave(rows)[torch.randperm(rows.sum(), generator=torch.Generator().manual_seed(0))]
    sizes = {"tokens": len(ids) // 2, "experts": len(rows) - 1, "hidden": hidden, "intermediate": intermediate}
    case = make_case(Backend("auto", "cuda"), format, batch_invariant=True, **sizes).replace(ids=ids.view(-1, 2).cuda())
    assert_same_bits(case.check(rows=slice(None, None, 701)), case.run(chunk_size=200))


@pytest.mark.parametrize("format", FAST_FORMATS)
def test_rows_too_long_to_load_at_once(cuda_backend, format):
    for hidden, intermediate, top_k in ((14368, 64, 1), (96, 4128, 5), (1056, 1056, 24)):
        case = make_case(cuda_backend, format, top_k=top_k, hidden=hidden, intermediate=intermediate, bias=True)
        for tokens in (1, 5):
            case.first(tokens).check()


@pytest.mark.parametrize("slots", [8, 9, 17, 32])
def test_few_tokens_that_name_one_expert_many_times(cuda_backend, slots):
    case = make_case(cuda_backend, tokens=4, experts=9, top_k=8)
    case.ids.view(-1)[-slots:] = 5
    case.check()


@pytest.mark.parametrize(
    ("format", "dtype", "hidden"), [("dense", FP32, 64), ("dense", BF16, 72), (GENERAL_FORMATS[0], BF16, 64)]
)
def test_a_cuda_kernel_declines_with_its_reason_and_auto_still_serves(cuda_backend, format, dtype, hidden):
    case = make_case(cuda_backend, format, dtype, hidden=hidden)
    with pytest.raises(ValueError, match="declines"):
        case.run()
    assert moe_ops.explain(*case.arguments).backend == "triton"
    case.replace(backend=Backend("auto", "cuda")).check()


@pytest.mark.parametrize(
    "options",
    [
        {"interleaved": True},
        {"activation": "swigluoai", "interleaved": False},
        {"activation": "swigluoai", "swiglu_alpha": 0.7, "swiglu_limit": 0.5},
        {"apply_router_weight_on_input": True},
        {"chunk_size": 3},
        {"global_num_experts": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(backend, options):
    case = make_case(backend, dtype=FP16, tokens=20 if backend.is_cuda_kernel else 7, bias=True, **options)
    case.check()
    case.first(1).check()


def test_the_two_gelus_are_told_apart(general_backend):
    exact = make_case(general_backend, dtype=FP32, activation="gelu")
    approximate = exact.replace(activation="gelu_tanh").check()
    with pytest.raises(AssertionError):
        exact.check(approximate)


@pytest.mark.parametrize(("format", "w2_format"), [("int4-g32+zp", "dense"), ("fp8-token", "int8-g32")])
def test_each_weight_has_its_own_format(backend, format, w2_format):
    make_case(backend, format, w2_format=w2_format, may_decline=True).check()


def test_transposed_weights(backend):
    case = make_case(backend, may_decline=True)
    case.replace(w1=case.w1.mT.contiguous().mT, w2=case.w2.mT.contiguous().mT).check()


def test_expert_map_shares_add_up(backend):
    whole = make_case(backend, dtype=FP16, tokens=9)
    total = torch.zeros_like(whole.x)
    for owned in ([3, 0], [1, 2]):
        expert_map = torch.tensor([owned.index(e) if e in owned else -1 for e in range(4)], device=backend.device)
        w1, w2 = whole.w1[owned], whole.w2[owned]
        total += whole.replace(w1=w1, w2=w2, real=(w1, w2), expert_map=expert_map.int(), global_num_experts=4).check()
    whole.check(total)


@pytest.mark.parametrize(("dtype", "groups"), [(FP8, 1), (FP8, 2), (torch.int8, 1)], ids=str)
def test_hidden_states_that_come_quantised(backend, dtype, groups):
    case = make_case(backend, hidden=160)
    codes = (case.x * 20).to(dtype)
    scale = torch.linspace(0.03, 0.07, 5 * groups, device=backend.device).view(5, groups)
    real = codes.float() * scale.repeat_interleave(160 if groups == 1 else 128, 1)[:, :160]
    got = case.replace(x=codes).run(hidden_states_scale=scale, out_dtype=BF16)
    case.replace(x=real.bfloat16()).check(got)


@pytest.mark.parametrize("chunk_size", [2, 8192])
def test_the_three_forms_agree(backend, chunk_size):
    case = make_case(backend, chunk_size=chunk_size)
    expected, out, x = case.check(), torch.empty_like(case.x), case.x.clone()
    assert case.run(out=out) is out
    version = x._version
    torch.ops.moe.fused_experts_(x, *case.arguments[1:], backend=backend.name, chunk_size=chunk_size)
    assert x._version > version
    assert_same_bits(out, expected)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp", "fp8-b128x128-group"])
def test_batch_invariant_rows_keep_their_bits_at_any_token_count(device, format):
    sizes = {"tokens": 700 if device == "cuda" else 40, "hidden": 512, "intermediate": 256}
    case = make_case(Backend("auto", device), format, batch_invariant=True, **sizes)
    whole = case.run()
    case.check(whole, rows=slice(8))
    for tokens in (1, 4, 33):
        assert_same_bits(case.first(tokens).run(), whole[:tokens])


def test_float64():
    make_case(Backend("auto", "cpu"), dtype=torch.float64, bias=True).check()


def test_the_comparison_notices_one_wrong_element():
    case = make_case(Backend("torch", "cpu"), tokens=50)
    got = case.check()
    got[17, 3] += 0.1
    with pytest.raises(AssertionError, match=r"\[17, 3\]"):
        case.check(got)


@pytest.mark.parametrize(
    ("format", "intermediate", "options"),
    [
        ("fp8-b128x128-group", 256, {}),
        ("fp8-b128x128-group", 192, {}),
        ("fp8-b128x128-group", 160, {}),
        ("fp8-b128x128-group", 160, {"interleaved": True}),
        ("fp8-b64x128-token", 128, {"activation": "relu2"}),
    ],
    ids=str,
)
def test_fp8_blocks_line_up_with_tiles_or_not(general_backend, format, intermediate, options):
    case = make_case(general_backend, format, tokens=20, experts=2, hidden=256, intermediate=intermediate, **options)
    case.check()
