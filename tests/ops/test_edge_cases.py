"""Inputs that have broken other MoE kernels. Graph replay is in test_graphs.py, and routing in test_routing.py."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import BF16, FP8, FP16, FP32, Backend, assert_same_bits, make_case

import moe_ops
from moe_ops import dispatch

FP8_FORMATS = ["fp8-static", "fp8-tensor", "fp8-token", "fp8-b128x128-group", "int8-token"]


def token_counts(backend):
    """One slot count for each way that a kernel finds its rows. The interpreter is too slow for the last."""
    return (1, 6, 200) if backend.device == "cuda" else (1, 6)


@pytest.mark.parametrize(("hidden", "intermediate"), [(2880, 48), (1856, 48), (1856, 32), (72, 40), (33, 17), (1, 1)])
def test_awkward_widths(backend, hidden, intermediate):
    """The CUDA kernels must take every multiple of 32, and may leave the other widths to Triton."""
    sizes = {"hidden": hidden, "intermediate": intermediate}
    case = make_case(backend, tokens=200, experts=2, bias=True, **sizes, may_decline=intermediate % 32 > 0)
    for tokens in token_counts(backend):
        case.first(tokens).check()


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (61, 6), (61, 22), (1025, 6), (4096, 1)])
def test_awkward_expert_counts(backend, experts, top_k):
    case = make_case(backend, tokens=200, experts=experts, top_k=top_k, may_decline=experts > 1024)
    case.ids[0, 0] = experts - 1
    for tokens in token_counts(backend) if backend.device == "cuda" else (2,):
        case.first(tokens).check()


@pytest.mark.parametrize("chunk_size", [8192, 70_000])
def test_more_tokens_than_a_grid_axis_holds(gpu_backend, chunk_size):
    case = make_case(gpu_backend, tokens=70_000, experts=8, top_k=8, intermediate=64, chunk_size=chunk_size)
    case.check(rows=[0, 8191, 8192, 65_535, 65_536, 69_999])


def test_more_than_2_to_the_31_intermediate_elements(gpu_backend):
    case = make_case(gpu_backend, tokens=66_000, experts=8, top_k=8, hidden=4096, chunk_size=66_000)
    case.ids[-1] = 7  # the last rows, whether they are kept in order of slot or of expert
    case.check(rows=[0, 33_000, 65_535, 65_536, 65_998, 65_999])
    del case
    torch.cuda.empty_cache()


@pytest.mark.parametrize("format", ["dense", "int4-g128+zp"])
def test_a_weight_stack_past_2_to_the_31(gpu_backend, format):
    case = make_case(gpu_backend, format, tokens=40, experts=2, hidden=4096, intermediate=1024)
    before = 2**31 // (2 * 1024 * 4096) * (1 if format == "dense" else 2)  # elements, or bytes of 4-bit codes

    def moved_to_the_end(weight):
        if isinstance(weight, torch.Tensor):
            return torch.nn.functional.pad(weight, (0, 0) * (weight.dim() - 1) + (before, 0))
        tensors = {name: moved_to_the_end(tensor) for name, tensor in weight.named_buffers()}
        return moe_ops.QuantizedWeight(weight.format, weight.columns, **tensors)

    huge = case.replace(w1=moved_to_the_end(case.w1), w2=moved_to_the_end(case.w2), ids=case.ids + before)
    for tokens in (1, 40):
        case.first(tokens).check(huge.first(tokens).run())
    del huge
    torch.cuda.empty_cache()


@pytest.mark.parametrize("format", ["int4-g128+zp", "int4", "int8"])
def test_many_tokens_on_rows_with_one_scale(gpu_backend, format):
    """No load slows the loop down, so a product is still running when the next step expands its weights."""
    make_case(gpu_backend, format, FP16, tokens=150, hidden=128, intermediate=512).check()


def test_no_tokens(backend):
    case = make_case(backend, tokens=0)
    assert case.run().shape == (0, 64)
    assert case.run(out=case.x).shape == (0, 64)


def test_experts_without_tokens_are_not_read(backend):
    case = make_case(backend, tokens=200, experts=6)
    case.ids.copy_(torch.tensor([4, 1]))
    case.w1[[0, 2, 3, 5]] = case.w2[[0, 2, 3, 5]] = math.nan
    for tokens in token_counts(backend):
        case.first(tokens).check()


def test_a_rank_with_no_slot_gives_zeros(backend):
    case = make_case(backend, tokens=200, bias=True, expert_map=torch.full((4,), -1, device=backend.device).int())
    for tokens in token_counts(backend):
        assert not case.first(tokens).run(out=torch.full_like(case.x[:tokens], math.nan)).any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("expert_map", [None, [2, -1, 0, 7, 1, 3]], ids=["unmapped", "mapped"])
def test_bad_ids_are_skipped(backend, dtype, expert_map):
    bad = [-1, 4 if expert_map is None else 6, 2**31 - 1, -(2**31)]
    bad += [2**32 + 1, 2**32, -(2**32)] if dtype == torch.int64 else []
    case = make_case(backend, tokens=200, top_k=3, bias=True)
    if expert_map:
        case = case.replace(expert_map=torch.tensor(expert_map, dtype=dtype, device=backend.device))
    ids = case.ids.to(dtype)
    is_bad = torch.arange(600, device=backend.device).view(200, 3) % 4 != 1
    ids[is_bad] = torch.tensor(bad * 450, dtype=dtype, device=backend.device)[:450]
    case = case.replace(ids=ids, weights=case.weights.masked_fill(is_bad, math.nan))
    for tokens in token_counts(backend):
        case.first(tokens).check()


def test_large_results_of_pairs_that_cancel(backend):
    """Like inputs meet weights whose groups have a mean, so each pair's result is far larger than a random sum."""
    sizes = {"tokens": 8, "experts": 6, "top_k": 6, "hidden": 1024, "intermediate": 512}
    case = make_case(backend, "int4-g128+zp+positive", w2_format="int4-g128+zp", activation="swigluoai", **sizes)
    case.replace(x=case.x.abs()).check()


def test_repeated_ids_add_their_weights(backend):
    case = make_case(backend, tokens=200, top_k=6, bias=True)
    case.ids.fill_(2)
    for tokens in token_counts(backend):
        repeated = case.first(tokens)
        repeated.replace(ids=repeated.ids[:, :1], weights=repeated.weights.sum(1, keepdim=True)).check(repeated.run())


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp", "fp8-b128x128-group", "int8-token"])
def test_padding_rows_do_not_reach_the_others(backend, format):
    for tokens in (4, 200) if backend.device == "cuda" else (6,):
        case = make_case(backend, format, tokens=tokens)
        x = case.x.clone()
        x[0::4], x[1::4], x[2::4] = math.nan, math.inf, 1e30
        assert_same_bits(case.replace(x=x).run()[3::4], case.check()[3::4])


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp", "fp8-b128x128-group"])
def test_a_row_keeps_its_bits_however_the_others_are_routed(gpu_backend, format):
    for tokens in (4, 300):
        case = make_case(gpu_backend, format, tokens=tokens, experts=16, hidden=512, intermediate=256)
        expected = case.run()[-1]
        for others in (case.ids[-1], -1):
            ids = case.ids.clone()
            ids[:-1] = others
            assert_same_bits(case.replace(ids=ids).run()[-1], expected)


@pytest.mark.parametrize("format", ["dense", "fp8-tensor", "fp8-b128x128-group"])
def test_dirty_scratch(backend, format, monkeypatch):
    """Every buffer that the call allocates starts as bytes of 0xff: NaN in each float type, and -1 in integers."""

    def dirty(allocate):
        def allocate_dirty(*arguments, **options):
            tensor = allocate(*arguments, **options)
            tensor.untyped_storage().fill_(0xFF)
            return tensor

        return allocate_dirty

    def allocate_raw(size, stream):
        held.append(torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda"))
        return held[-1].data_ptr()

    for tokens in token_counts(backend):
        case, held = make_case(backend, format, tokens=tokens, hidden=160, intermediate=96, bias=True), []
        case.ids[:, 0] = -1
        expected = case.check()
        with monkeypatch.context() as patch:
            for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
                patch.setattr(owner, name, dirty(getattr(owner, name)))
            if backend.is_cuda_kernel:
                patch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", allocate_raw)
                patch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", lambda address: None)
            dispatch.forget_plans()  # a plan holds the allocator's functions
            assert_same_bits(case.run(), expected)
        dispatch.forget_plans()
        assert bool(held) == backend.is_cuda_kernel


VIEWS = {
    "sliced": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    "strided": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "transposed": lambda t: t.T.contiguous().T,
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, view):
    case = make_case(backend, may_decline=True)
    case.replace(ids=VIEWS[view](case.ids), weights=VIEWS[view](case.weights)).check()
    case.replace(x=VIEWS[view](case.x)).check()
    case.check(case.run(out=VIEWS[view](torch.zeros_like(case.x))))


def test_chunks_of_one_row_with_an_odd_pitch(backend):
    case = make_case(backend, chunk_size=1)
    case.replace(x=torch.nn.functional.pad(case.x, (0, 1))[:, :-1]).check()


def test_one_row_expanded_to_all_tokens(backend):
    case = make_case(backend, may_decline=True)
    case.replace(**{name: getattr(case, name)[:1].expand(5, -1) for name in ("x", "weights", "ids")}).check()


def test_weights_that_are_slices_or_only_8_byte_aligned(backend):
    case = make_case(backend, may_decline=True)
    wider = torch.cat([case.w1, case.w1], 2)[..., :64]
    shifted = torch.cat([case.w2.new_zeros(4), case.w2.flatten()])[4:].view(case.w2.shape)
    case.replace(w1=wider).check()
    case.replace(w2=shifted).check()


@pytest.mark.parametrize(("ids", "weights"), [(torch.int64, FP32), (torch.int32, BF16), (torch.int64, FP16)], ids=str)
def test_routing_types(backend, ids, weights):
    case = make_case(backend, tokens=200)
    for tokens in token_counts(backend):
        case.replace(ids=case.ids.to(ids), weights=case.weights.to(weights)).first(tokens).check()


def test_float32_biases(backend):
    case = make_case(backend, bias=True, may_decline=True)
    case.replace(**{name: case.options[name].float() for name in ("w1_bias", "w2_bias")}).check()


def test_an_expert_may_overflow_fp16_before_it_is_weighted(backend):
    case = make_case(backend, dtype=FP16, tokens=200)
    case.x.mul_(8)
    case.w2.mul_(20_000)
    assert not case.first(1).run().isfinite().all()
    case.weights.mul_(1e-3)
    for tokens in token_counts(backend):
        case.first(tokens).check()


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_rows_too_small_for_an_8_bit_scale(backend, format):
    case = make_case(backend, format, tokens=300 if backend.device == "cuda" else 4)
    case.x[0], case.x[1] = 0, 1e-37
    case.check()
    assert case.replace(x=torch.zeros_like(case.x)).run().abs().max() == 0


def test_inputs_past_a_static_scale_saturate(backend):
    case = make_case(backend, "fp8-static", tokens=300 if backend.device == "cuda" else 4)
    assert case.replace(x=case.x * 1000).run().isfinite().all()


def test_split_sums_repeat_their_bits(backend):
    on_gpu = backend.device == "cuda"
    case = make_case(backend, "int4-g128+zp", tokens=4, hidden=4096 if on_gpu else 256, intermediate=256)
    expected = case.check()
    assert_same_bits(*torch.broadcast_tensors(torch.stack([case.run() for _ in range(100 if on_gpu else 1)]), expected))


def test_the_functional_form_changes_no_input(backend):
    case = make_case(backend, apply_router_weight_on_input=True)
    before = [tensor.clone() for tensor in case.arguments]
    case.run()
    assert_same_bits(list(case.arguments), before)


def test_out_may_be_hidden_states(backend):
    for tokens in token_counts(backend):
        case = make_case(backend, tokens=tokens, hidden=256)
        x = case.x.clone()
        case.check(case.replace(x=x).run(out=x))


def test_any_other_overlap_is_refused(backend):
    case = make_case(backend)
    longer = torch.cat([case.x, case.x])
    with pytest.raises(ValueError, match="out overlaps hidden_states"):
        case.replace(x=longer[:5]).run(out=longer[1:6])
    with pytest.raises(ValueError, match="out overlaps w1"):
        case.run(out=case.w1[0, :5])
    with pytest.raises(ValueError, match="expanded"):
        case.run(out=longer[:1].expand(5, -1))


@pytest.mark.parametrize("tokens", [2, 100])
def test_two_streams_share_a_layer(gpu_backend, tokens):
    first = make_case(gpu_backend, "int4-g128+zp", tokens=tokens, hidden=1024, intermediate=512)
    cases = first, first.replace(x=-first.x, ids=3 - first.ids)
    expected, streams, results = [case.run() for case in cases], [torch.cuda.Stream() for _ in cases], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # holds both queues back, so that they then run together
    for _ in range(10):
        for case, stream in zip(cases, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(case.replace(x=case.x.clone()).run())
    torch.cuda.synchronize()
    assert_same_bits(results, expected * 10)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(gpu_backend):
    for tokens in (1, 200):
        make_case(Backend(gpu_backend.name, "cuda:1"), tokens=tokens).check()
    assert torch.cuda.current_device() == 0


def test_no_call_waits_for_the_gpu(gpu_backend):
    cases = [make_case(gpu_backend, format, tokens=n) for format in ("dense", "fp8-tensor") for n in (1, 200)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [case.run() for case in cases]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for case, result in zip(cases, results, strict=True):
        case.check(result)


def test_scratch_is_bounded_by_the_chunk_and_freed(gpu_backend):
    case = make_case(gpu_backend, tokens=81_920, hidden=256, intermediate=128)
    out, peaks = torch.empty_like(case.x), []
    for tokens in (8192, 81_920):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        case.first(tokens).run(out=out[:tokens])
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert torch.cuda.memory_allocated() <= before
    assert 0 < peaks[1] <= 1.1 * peaks[0]


def test_gate_and_up_scales_differ_and_w2_has_one_group(backend):
    case = make_case(backend, "int4-g128+zp", hidden=256, intermediate=128)
    case.w1.scale[..., 128:] *= 4
    case.real[0][:, 128:] *= 4
    assert (case.w1.scale.shape[1], case.w2.scale.shape[1]) == (2, 1)
    case.check()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_casting_a_module_leaves_quantised_tensors_alone(backend, dtype):
    case = make_case(backend, "fp8-b128x128-group", FP32)
    experts = case.module().to(dtype)
    assert (experts.w1.values.dtype, experts.w1.scale.dtype) == (FP8, FP32)
    case = case.replace(x=case.x.to(dtype))
    case.check(experts(case.x, case.weights, case.ids))


def test_import_needs_no_gpu_triton_or_extension():
    script = """
import sys
sys.modules["triton"] = sys.modules["moe_ops._C"] = None
import torch, moe_ops, reference
reference.make_case(reference.Backend("auto", "cpu"), "int4-g32").check()
assert not torch.cuda.is_initialized() and "transformers" not in sys.modules
"""
    paths = [str(Path(moe_ops.__file__).parents[1]), str(Path(__file__).parents[1])]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {paths}{script}"], check=True)
