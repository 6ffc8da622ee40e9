"""`CachedExperts` against the resident layer. On the CPU, the cache's two steps run as plain Python or interpreted."""

import copy
import gc
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from layers import FORMATS, random_experts, random_tokens
from reference import BF16, FP32, assert_rows_close, assert_same_bits, capture

import moe_ops
from moe_ops import CachedExperts
from moe_ops.backends.reference import cache as reference_steps
from moe_ops.backends.triton import cache as triton_steps
from moe_ops.offload import pinned

EXPERTS, HIDDEN, SIZE = 12, 64, 64
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_KERNEL_DEVICE = [pytest.mark.gpu] if torch.cuda.is_available() else []


def dtype_on(device):
    return BF16 if device == "cuda" else FP32


def layer_on(device, format="int4-g32", experts=EXPERTS, **options):
    layer = random_experts(format, experts, HIDDEN, SIZE, dtype=dtype_on(device), **options)
    return layer.requires_grad_(False).to(device)


def tokens_on(device, count, seed=0, experts=EXPERTS, top_k=2):
    return random_tokens(count, experts, HIDDEN, top_k, seed, dtype_on(device), device)


def assert_close(got, wanted, format=""):
    """On a GPU, a wave may take another kernel than the whole layer, and only some kernels round activations."""
    may_round = format.startswith("fp8") or format == "int8-token"
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert_rows_close(got, wanted, (0.3 if may_round else 0.04) if got.is_cuda else 1e-4)


def naming(device, *ids):
    x, weights, _ = tokens_on(device, 1, top_k=len(ids))
    return x, weights, torch.tensor([ids], device=device)


@pytest.mark.parametrize("seed", range(2 * len(FORMATS)))
def test_drawn_routings_and_capacities(device, seed):
    draw, format = random.Random(seed), FORMATS[seed % len(FORMATS)]
    experts = draw.choice([1, 5, 12] if device == "cpu" else [5, 40])
    known, options = experts, {"activation": draw.choice(["silu", "gelu"])}
    if draw.random() < 0.3:
        known = experts + 3
        options["expert_map"] = torch.tensor(draw.sample(range(-3, experts), known)).clamp(min=-1)
    layer = layer_on(device, format, experts, apply_router_weight_on_input=draw.random() < 0.2, **options)
    cached = CachedExperts(layer, draw.randint(1, experts + 1), device)
    cold = copy.deepcopy(cached)
    top_k, uses = draw.randint(1, min(known, 4)), 0
    for step in range(8):
        x, weights, ids = tokens_on(device, draw.choice([0, 1, 1, 1, 2, 3, 30]), seed + step // 2, known, top_k)
        if draw.random() < 0.4:
            ids[:1, 0], ids[1:2, -1], ids[2:3], ids[3:4] = -1, known, 2**32, 0
        got = cached(x, weights, ids)
        assert_close(got, layer(x, weights, ids), format)
        cold.clear()
        assert_same_bits(got, cold(x, weights, ids))
        valid = ids[(ids >= 0) & (ids < known)]
        uses += len(set((valid if known == experts else layer.expert_map[valid]).tolist()) - {-1})
    assert (cached.hits + cached.misses, cold.hits, cold.misses) == (uses, 0, uses)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=ON_KERNEL_DEVICE) for seed in range(6)])
def test_the_kernels_follow_the_policy_and_spare_the_lines_in_use(seed):
    draw, generator = random.Random(seed), torch.manual_seed(seed)
    experts = [3, 16, 37][seed % 3]
    capacity = draw.randint(2, experts)
    table = torch.tensor([[line if line < capacity else -1 for line in range(experts)], [0] * experts])
    expected = table, torch.zeros(3, dtype=torch.int64)
    state = [tensor.to(KERNEL_DEVICE, copy=True) for tensor in expected]
    shapes = {torch.int32: (5000,), torch.uint8: (3, 7), torch.float16: (2,)}
    sources = [torch.randint(99, (experts, *shape)).to(KERNEL_DEVICE, dtype) for dtype, shape in shapes.items()]
    cache = [source.new_zeros(capacity, *source.shape[1:]) for source in sources]
    for count in (1, capacity, 3 * experts, 2, 200, capacity, capacity + 1):
        ids = torch.randint(-1, experts + 1, (count, 1), generator=generator)
        wave_size, overlaps = (experts, False) if count <= capacity else (max(capacity // 3, 1), True)
        maps, misses = triton_steps.look_up(ids.to(KERNEL_DEVICE), *state, wave_size, overlaps)
        wanted_maps, wanted_misses = reference_steps.look_up(ids, *expected, wave_size, overlaps)
        assert_same_bits([tensor.cpu() for tensor in (*state, maps[:, :experts])], [*expected, wanted_maps])
        in_use = set()
        for map, missing, wanted in zip(maps, misses, wanted_misses.tolist(), strict=True):
            assert missing[: 1 + wanted[0]].tolist() == wanted[: 1 + wanted[0]]
            if wanted[0]:
                triton_steps.copy_misses(sources, cache, map, missing)
            lines = map[:experts].long()
            for source, held in zip(sources, cache, strict=True):
                assert torch.equal(held[lines[lines >= 0]], source[lines >= 0])
            assert not in_use & set(lines.tolist())
            in_use = set(lines.tolist()) - {-1}


def test_the_least_recently_used_expert_leaves(device):
    cached = CachedExperts(layer_on(device), 3, device)
    for ids, counts in (((7, 8), (0, 2)), ((9, 7), (1, 1)), ((0, 0), (0, 1)), ((7, 9), (2, 0)), ((8, -1), (0, 1))):
        cached.reset_counts()
        cached(*naming(device, *ids))
        assert (cached.hits, cached.misses) == counts

    x, weights, ids = tokens_on(device, 9)
    for _ in range(2):  # more pairs than lines, but the experts fit
        cached.reset_counts()
        cached(x, weights, ids % 3 * 4)
    assert (cached.hits, cached.misses) == (3, 0)


def test_an_invariant_call_gives_a_token_the_same_bits_in_any_batch(device):
    cached, tokens = CachedExperts(layer_on(device, batch_invariant=True), 8, device), tokens_on(device, 9, top_k=4)
    assert_same_bits(cached(*(tensor[:1] for tensor in tokens)), cached(*tokens)[:1])


@pytest.mark.parametrize("format", ["dense", "fp8-static"])
@pytest.mark.parametrize("way", ["copy", "assign", "part", "in place"])
def test_new_weights_leave_no_stale_line(device, format, way):
    old, new, tokens = layer_on(device, format), layer_on(device, format), tokens_on(device, 2)
    for tensor in (*new.w2.buffers(),) if format != "dense" else (new.w2,):
        tensor.copy_(tensor.view(torch.uint8).roll(1, 0).view(tensor.dtype) if tensor.dim() else 2 * tensor)
    cached = CachedExperts(old, 4, device)
    assert list(cached.state_dict()) == list(old.state_dict())
    cached(*tokens)
    if way == "in place":
        for name, tensor in cached.state_dict().items():
            tensor.copy_(new.state_dict()[name])
    elif way == "part" and format != "dense":
        cached.w2.load_state_dict(new.w2.state_dict())
    else:
        cached.load_state_dict(new.state_dict(), assign=way == "assign")
    assert_same_bits(cached(*tokens), CachedExperts(new, 4, device)(*tokens))
    assert all(
        tensor.is_cpu and (device == "cpu" or tensor.is_pinned())
        for tensor in (*cached.parameters(), *cached.buffers())
    )


@pytest.mark.parametrize("format", ["dense", "int4-g32"])
def test_gradients_reach_the_inputs(device, format):
    layer, (x, weights, ids) = layer_on(device, format), tokens_on(device, 9)
    inputs = x.requires_grad_(), weights.requires_grad_()
    got, wanted = (
        torch.autograd.grad(module(*inputs, ids).float().square().sum(), inputs)
        for module in (CachedExperts(layer, 3, device), layer)
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_that_updates_the_cache(device, compiler):
    torch.compiler.reset()
    layer = layer_on(device)
    cached, eager = CachedExperts(layer, 4, device), CachedExperts(layer, 4, device)
    compiled = torch.compile(cached, fullgraph=True, backend=compiler, dynamic=True)
    for seed, count in enumerate((2, 2, 9, 3)):
        tokens = tokens_on(device, count, seed // 2)
        assert_same_bits(compiled(*tokens), eager(*tokens))
    assert (cached.hits, cached.misses) == (eager.hits, eager.misses)
    if compiler == "aot_eager":
        x = tokens[0].requires_grad_()
        got, wanted = (torch.autograd.grad(module(*tokens).sum(), x) for module in (compiled, layer))
        torch.testing.assert_close(got, wanted)


def test_the_schema_names_all_that_is_written(device):
    cached, (x, weights, ids) = CachedExperts(layer_on(device), 4, device), tokens_on(device, 2)
    arguments = x, cached._w1, cached._w2, weights, ids, cached._cache, cached._table, cached._counters, x.clone()
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(torch.ops.moe.cached_experts.default, arguments, cached._arguments, test_utils=checks)


def test_inside_a_layer_that_is_moved_and_cast(device):
    layer, x = layer_on("cpu", "dense"), tokens_on(device, 5)[0].half()
    router = torch.randn(EXPERTS, HIDDEN, generator=torch.manual_seed(0))
    moe = moe_ops.MoE(router.clone(), CachedExperts(layer, 4, device), 2).to(device).half()
    assert (moe.experts.w1.device.type, moe.experts.w1.dtype) == ("cpu", torch.float16)
    with torch.no_grad():
        wanted = moe_ops.MoE(router, layer, 2).to(device).half()(x)
        assert_rows_close(moe(x), wanted, 0.01)
        with torch.autocast(device, torch.float16):
            assert_rows_close(moe(x.float()), wanted, 0.01)

    gc.disable()
    try:
        reference = weakref.ref(moe.experts)
        del moe
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("way", ["captured", "reduce-overhead"])
def test_a_replay_follows_new_routing_and_new_weights(count, way):
    layer, tokens = layer_on("cuda"), tokens_on("cuda", count)
    cached = CachedExperts(layer, 4)
    if way == "captured":
        graph, out = capture(lambda: cached(*tokens))
    else:
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        compiled = torch.compile(cached, fullgraph=True, mode=way)
    for seed in range(1, 7):
        if seed == 6:
            layer.w2.scale.mul_(-2)
            cached.load_state_dict(layer.state_dict())
        torch._foreach_copy_(tokens, tokens_on("cuda", count, min(seed, 5)))
        if way == "captured":
            graph.replay()
        else:
            out = compiled(*tokens)
            assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        assert_close(out, layer(*tokens))


def test_what_is_needed_is_named(monkeypatch):
    layer = layer_on("cpu")
    for arguments, error, complaint in (
        ((layer, 0), ValueError, "at least 1 expert"),
        ((layer, 2, "meta"), ValueError, "must be on a CUDA device"),
        ((copy.deepcopy(layer).to("meta"), 2), ValueError, "load its weights"),
        ((layer.w1, 2), TypeError, "must be a moe_ops.Experts"),
    ):
        with pytest.raises(error, match=complaint):
            CachedExperts(*arguments)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        CachedExperts(layer, 2)

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(pinned, "_driver", lambda: SimpleNamespace(cuMemHostAlloc=lambda *_: 2))
    with pytest.raises(RuntimeError, match="cannot pin 1,000 more bytes"):
        pinned._allocate(1000)
