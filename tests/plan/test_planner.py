"""The CUDA kernels check nothing, so their plans must fit every GPU, those that no test runs on included."""

import math
import random

import pytest
import torch

import moe_ops
from moe_ops import _C
from moe_ops.contract import bind_batched, bind_experts, bind_grouped_mm, bind_linear, bind_moe, parse_format
from moe_ops.functional import unwrap

# Compute capability, SMs, and KiB of shared memory for a block.
DEVICES = {
    "T4": (75, 40, 64),
    "A100": (80, 108, 163),
    "RTX 3090": (86, 82, 99),
    "RTX 4090": (89, 128, 99),
    "RTX 5090": (120, 170, 99),
    "B200": (100, 148, 227),
    "H100": (90, 132, 227),
    "H100 slice": (90, 14, 227),
}
FORMATS = ["dense", "int4-g128", "int4-g32", "int8-g128", "int8-token", "fp8", "fp8-token", "fp8-b128x128-group"]
STREAMING, AMPERE, HOPPER = _C.Family.streaming, _C.Family.ampere, _C.Family.hopper


def target_of(name):
    capability, num_sms, kibibytes = DEVICES[name]
    limits = {"capability": capability, "architecture": capability, "num_sms": num_sms, "shared_bytes": kibibytes << 10}
    return _C.Target(_C.Device(**limits, has_hopper_kernels=capability == 90))


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(name, experts, n, k):
    """Shapes only."""
    format = parse_format(name)
    if format.is_dense:
        return empty(experts, n, k)
    values = empty(experts, n, *((k // 32, 4) if format.is_packed else (k,)), dtype=format.dtype)
    groups = math.ceil(k / (format.group_size or k))
    grid = (math.ceil(n / format.block_rows), groups) if format.block_rows else (groups, n)
    dtype = torch.float16 if format.is_integer and format.group_size else torch.float32
    return moe_ops.QuantizedWeight(name, k, values, empty(experts, *grid, dtype=dtype))


def layer(format, experts, hidden, inner, **options):
    """Gives problem(tokens, top_k)."""
    w1 = unwrap("w1", weight(format, experts, 2 * inner, hidden), options)
    w2 = unwrap("w2", weight(format, experts, hidden, inner), options)

    def problem(tokens, top_k, saves=False):
        routing = empty(tokens, top_k, dtype=torch.float32), empty(tokens, top_k, dtype=torch.int32)
        return _C.ExpertsProblem(bind_experts(empty(tokens, hidden), w1, w2, *routing, **options), saves)

    return problem


def check_gemm(plan, table, target, format, n, k, rows, pairs_in_block):
    device, bits = target.device, parse_format(format).bits or 16
    if plan.kernel == _C.Kernel.gemv:
        k_per_split = plan.gemv.k_per_split
        assert math.ceil(k / k_per_split) * pairs_in_block <= {4: 20, 8: 24, 16: 32}[bits]
        assert k_per_split >= k or k_per_split * bits % 512 == 0, "a warp must start on a quad's 64 bytes"
    elif plan.kernel == _C.Kernel.streaming:
        config = plan.streaming
        warps = config.warps_n * config.split_k
        pipelines, sums = warps * 2 * 2432, warps * 1024 * (config.split_k > 1)
        assert pipelines + sums + config.split_k * config.staged_k_tiles * 2048 // bits <= device.shared_bytes
        assert warps <= 8
        assert config.staged_k_tiles >= min(table.block_m, rows), "a K tile of every token must fit"
        assert 1 <= config.blocks_n <= n // 16, "each block must have an N tile"
        assert config.unsorted_blocks == 0 or table.max_tiles <= config.unsorted_blocks < 2**20
    elif plan.kernel == _C.Kernel.ampere:
        assert device.shared_bytes >= 99 << 10
        assert 16 <= plan.ampere.block_m == table.block_m <= 128
        assert not plan.input.has_kernel
    else:
        config = plan.hopper
        assert config.block_m * config.cluster_size == table.block_m
        assert config.cluster_size <= config.num_blocks <= device.num_sms, "waiting blocks must all be resident"
        assert config.num_blocks % config.cluster_size == 0
        assert config.cluster_size == 1 or config.main_loop != _C.MainLoop.dequant
        assert (config.main_loop == _C.MainLoop.dequant) == (bits < 16 and not plan.input.is_quantized)


def drawn_layers(rng):
    for format in FORMATS * 10:
        yield format, round(2 ** rng.uniform(0, 9)), *(32 * round(2 ** rng.uniform(0, 9)) for _ in range(2))


def families_of(target):
    return [family for family in (STREAMING, AMPERE, HOPPER) if not _C.lacks(family, target.device)]


def test_the_plans_of_experts_fit_each_device():
    rng, kernels = random.Random(1), set()
    for format, experts, hidden, inner in drawn_layers(rng):
        problem = layer(format, experts, hidden, inner)
        for target in map(target_of, [*DEVICES] * 4):
            tokens, top_k = round(2 ** rng.uniform(0, 13)), rng.choice([1, 2, 6, 8, 20, 24])
            for family in families_of(target):
                plan = _C.plan(family, problem(tokens, top_k), target)
                check_gemm(plan.up, plan.table, target, format, 2 * inner, hidden, tokens * top_k, 1)
                check_gemm(plan.down, plan.table, target, format, hidden, inner, tokens * top_k, top_k)
                assert plan.up.hopper.counts_tiles == (plan.down.hopper.awaited_n_tiles > 0)
                assert plan.workspace_bytes <= tokens * top_k * (5 * hidden + 4 * inner + 64) + 256 * (experts + 16)
                kernels.add(plan.up.kernel.name)
    assert kernels == {"gemv", "streaming", "ampere", "hopper"}


def test_the_plans_of_linears_fit_each_device():
    rng, kernels = random.Random(2), set()
    for format, _, n, k in drawn_layers(rng):
        w = weight(format, 1, n, k)
        tensors = [w] if format == "dense" else [w.values, w.scale]
        for target in map(target_of, [*DEVICES] * 4):
            tokens = round(2 ** rng.uniform(0, 11))
            call = bind_linear(empty(tokens, k), tensors, weight_format=format)
            for family in families_of(target):
                plan = _C.plan(family, _C.GemmProblem(call), target)
                check_gemm(plan.gemm, plan.table, target, format, n, k, tokens, 1)
                assert plan.table.source == _C.TableSource.none
                assert plan.table.max_tiles == math.ceil(tokens / plan.table.block_m) * plan.gemm.split_k
                assert plan.gemm.split_k == 1 or k % (128 * plan.gemm.split_k) == 0
                kernels.add(plan.gemm.kernel.name)
    assert kernels == {"gemv", "streaming", "ampere", "hopper"}


@pytest.mark.parametrize("device", ["H100", "A100"])
def test_blocks_split_k_only_where_each_split_is_a_weight_of_its_own(device):
    def split_k(format, tokens=256, **options):
        w = weight(format, 1, 1024, 4096)
        call = bind_linear(empty(tokens, 4096), [w.values, w.scale], weight_format=format, **options)
        return _C.plan(families_of(target_of(device))[-1], _C.GemmProblem(call), target_of(device)).gemm.split_k

    assert split_k("int4-g128") > 1
    assert split_k("int4-g128", tokens=8192) == 1
    assert split_k("int4-g128", batch_invariant=True) == 1
    assert split_k("int4-g4096") == 1
    assert split_k("fp8-b128x128") == 1
    assert (split_k("fp8") == 1) == (device == "H100")  # whose FP8 main loop cannot


def test_l2_evicts_first_only_weights_that_are_read_once():
    def eviction(hidden, tokens):
        plan = _C.plan(HOPPER, layer("int4-g32", 32, hidden, 256)(tokens, 4), target_of("H100"))
        return plan.up.evictions.weights.name

    assert eviction(hidden=2048, tokens=64) == "first"
    assert eviction(hidden=2048, tokens=4096) == "unchanged"
    assert eviction(hidden=2880, tokens=64) == "unchanged"  # two K tiles share a line


@pytest.mark.parametrize(("inner", "loop", "cluster_size"), [(2080, "dequant", 1), (2112, "blockwise", 2)])
def test_block_fp8_runs_in_clusters_only_with_a_main_loop_that_shares(inner, loop, cluster_size):
    plan = _C.plan(HOPPER, layer("fp8-b128x128-group", 20, 256, inner)(32_000, 1), target_of("H100"))
    assert plan.up.hopper.main_loop.name == loop
    assert plan.up.hopper.cluster_size == plan.down.hopper.cluster_size == cluster_size


@pytest.mark.parametrize("device", DEVICES)
def test_more_tokens_move_from_the_streaming_kernels_to_the_tiled_ones(device):
    problem, target = layer("int4-g128", 128, 2048, 768), target_of(device)
    chosen = [_C.choose(problem(2**power, 8), target)[0].name for power in range(14)]
    large = "hopper" if device.startswith("H100") else "triton" if device == "T4" else "ampere"
    assert chosen == ["streaming"] * chosen.index(large) + [large] * chosen.count(large)
    assert chosen[0] == "streaming"


@pytest.mark.parametrize(("device", "wanted"), [("H100", "hopper"), ("A100", "ampere"), ("T4", "triton")])
def test_gradients_and_invariance_keep_off_the_streaming_kernels(device, wanted):
    family, reason = _C.choose(layer("int4-g128", 8, 256, 128)(1, 2, saves=True), target_of(device))
    assert family.name == wanted
    assert "gradients" in reason
    family, reason = _C.choose(layer("int4-g128", 8, 256, 128, batch_invariant=True)(1, 2), target_of(device))
    assert family.name == wanted
    assert "depends on the batch" in reason


@pytest.mark.parametrize(
    ("device", "format", "wanted"),
    [
        ("A100", "fp8-b128x128-group", "ampere"),
        ("RTX 4090", "fp8-b128x128-group", "triton"),
        ("A100", "int8-token", "triton"),
        ("RTX 5090", "dense", "ampere"),
        ("B200", "dense", "triton"),
    ],
)
def test_triton_serves_many_tokens_only_on_faster_tensor_cores(device, format, wanted):
    assert _C.choose(layer(format, 8, 256, 128)(4096, 2), target_of(device))[0].name == wanted


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "gemv"), (128, "hopper")])
def test_a_whole_layer_plans_its_routed_and_shared_experts(tokens, kernel):
    routed = [empty(32, 1024, 2048)], [empty(32, 2048, 512)]
    shared = [empty(1, 1024, 2048)], [empty(1, 2048, 512)]
    call = bind_moe(empty(tokens, 2048), empty(32, 2048), *routed, *shared, 4)
    picks = {"topk_weights": empty(tokens, 4, dtype=torch.float32), "topk_ids": empty(tokens, 4, dtype=torch.int32)}
    call = call._replace(experts=call.experts._replace(**picks))
    plan = _C.plan(STREAMING if tokens == 1 else HOPPER, _C.MoeProblem(call), target_of("H100"))
    assert plan.experts.up.kernel.name == kernel
    assert plan.shared.up.kernel.name == ("gemv" if tokens == 1 else "streaming")
    assert not plan.router.config.has_large_tiles


def test_a_declined_call_gets_no_plan():
    problem, target = layer("dense", 8, 256, 48)(1, 2), target_of("H100")
    assert _C.choose(problem, target)[0].name == "triton"
    with pytest.raises(ValueError, match="multiples of 32"):
        _C.plan(STREAMING, problem, target)
    with pytest.raises(ValueError, match="not a Hopper"):
        _C.plan(HOPPER, layer("dense", 8, 256, 64)(1, 2), target_of("A100"))


def test_rows_that_come_grouped_need_no_sort():
    w1, w2, target = empty(8, 256, 64), empty(8, 64, 128), target_of("H100")
    batched = bind_batched(empty(8, 40, 64), w1, w2, empty(8, dtype=torch.int32))
    grouped = bind_grouped_mm(empty(40, 64), w1, empty(9, dtype=torch.int32))
    for family in (STREAMING, HOPPER):
        plan = _C.plan(family, _C.ExpertsProblem(batched), target)
        assert plan.table.source == _C.TableSource.counts
        assert not plan.has_combine
        assert _C.plan(family, _C.GemmProblem(grouped), target).table.source == _C.TableSource.offsets
