"""Every strategy with every experts kernel, on gloo ranks, against the whole layer in one process."""

import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layers import FORMATS, random_experts, random_tokens
from ranks import LOOPBACK, on_ranks
from reference import BF16, FP32, assert_rows_close, assert_same_bits, capture
from torch import distributed

import moe_ops
from examples.expert_parallel import LoopExperts
from moe_ops import ExpertParallel, TensorParallel, parallel
from moe_ops.parallel import AllGather, AllToAll, Batched, FixedAllToAll, Local, block_placement, expert_subset
from moe_ops.quant.tokens import quantize_tokens

ROOT = Path(__file__).parents[2]
EXPERTS, HIDDEN, TOKENS = 7, 160, [9, 0, 1, 5]  # neither the experts nor groups of 128 divide evenly
WITHOUT_SYNC = [AllGather(capacity=12), FixedAllToAll(9)]
STRATEGIES = [Local(), AllGather(), AllToAll(), *WITHOUT_SYNC]
STRATEGIES += [Batched(strategy) for strategy in STRATEGIES]
ACROSS_RANKS = [strategy for strategy in STRATEGIES if strategy.supports.across_ranks]
AXES = {
    "strategy": range(len(STRATEGIES)),
    "kernel": ["fused", "loop"],
    "format": FORMATS,
    "quantize": [None, "fp8-token", "fp8-group", "int8-token"],
    "chunk_size": [None, 4],
    "on_input": [False, True],
}


def combinations(world_size, is_full):
    """All that are valid, or enough of them that any two choices that can meet do meet."""
    valid = [
        (index, kernel, *others, on_input)
        for index, kernel, *others, on_input in itertools.product(*AXES.values())
        if world_size == 1 or STRATEGIES[index].supports.across_ranks
        if kernel == "fused" or not (on_input or isinstance(STRATEGIES[index], Batched))
    ]
    if is_full:
        return valid
    random.Random(world_size).shuffle(valid)
    met, chosen = set(), []
    for choices in valid:
        if pairs := set(itertools.combinations(enumerate(choices), 2)) - met:
            met |= pairs
            chosen.append(choices)
    return chosen


def awkward_tokens(rank, count=None, **options):
    """With a repeated expert, a token that has no expert, and an id that would wrap around to a valid one."""
    x, weights, ids = random_tokens(TOKENS[rank] if count is None else count, EXPERTS, HIDDEN, 3, rank, **options)
    ids[1:2], ids[2:3], ids[3:4, 0], ids[4:5, 1] = 6, -1, 2**32 + 1, EXPERTS
    return x, weights, ids


def share(whole, rank, world_size, *arguments, **options):
    own = expert_subset(whole, block_placement(EXPERTS, world_size)[rank])
    return ExpertParallel(own, None, *arguments, **options)


@torch.no_grad()
def run_combinations(rank, world_size, cases):
    x, weights, ids = awkward_tokens(rank)
    layers = {}
    for format in FORMATS:
        whole = random_experts(format, EXPERTS, HIDDEN, 32)
        own = expert_subset(whole, block_placement(EXPERTS, world_size)[rank])
        loop = LoopExperts(*(w if format == "dense" else w.dequantize() for w in (own.w1, own.w2)))
        layers[format] = {"fused": (whole, own), "loop": (moe_ops.Experts(whole.w1, whole.w2), loop)}
    for index, kernel, format, quantize, chunk_size, on_input in cases:
        whole, own = layers[format][kernel]
        options = {"apply_router_weight_on_input": on_input}
        layer = ExpertParallel(own, None, STRATEGIES[index], quantize=quantize, chunk_size=chunk_size, **options)
        sent = parallel.Tokens(*quantize_tokens(x, quantize), weights, ids, FP32).dequantize() if quantize else x
        torch.testing.assert_close(
            layer(x, weights, ids),
            whole(sent, weights, ids, **options),
            msg=f"{{}}\n{layer.strategy}, {kernel}, {format}, {quantize}, {chunk_size}, {on_input}".format,
        )


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_every_combination(world_size, request):
    on_ranks(world_size, run_combinations, combinations(world_size, request.config.getoption("--all-combinations")))


@torch.no_grad()
def run_defaults_and_placements(rank, world_size):
    whole, tokens = random_experts("int4", EXPERTS, HIDDEN, 32), awkward_tokens(rank)
    torch.testing.assert_close(share(whole, rank, world_size)(*tokens), whole(*tokens))
    for strategy in ACROSS_RANKS:
        assert share(whole, rank, world_size, strategy)(*awkward_tokens(rank, 0)).shape == (0, HIDDEN)

    placement = [[6, 0], [3], [5, 1, 2], [4]]
    own = expert_subset(whole, placement[rank])
    torch.testing.assert_close(ExpertParallel(own, placement=placement)(*tokens), whole(*tokens))
    own.expert_map = torch.tensor([placement[rank].index(id) if id in placement[rank] else -1 for id in range(7)])
    torch.testing.assert_close(ExpertParallel(own)(*tokens), whole(*tokens))
    with pytest.raises(ValueError, match="placement gives rank 0"):
        ExpertParallel(own, placement=placement[::-1])
    with pytest.raises(ValueError, match="Local does not support a group of several ranks"):
        share(whole, rank, world_size, Local())

    # Experts are split within each pair of ranks, and the intermediate size between the pairs.
    pair, _ = distributed.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = distributed.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    own = parallel.tensor_shard(expert_subset(whole, block_placement(EXPERTS, 2)[rank % 2]), rank // 2, 2)
    tokens = awkward_tokens(rank % 2 * 3)
    torch.testing.assert_close(TensorParallel(ExpertParallel(own, pair), across)(*tokens), whole(*tokens))


def test_defaults_placements_and_subgroups():
    on_ranks(4, run_defaults_and_placements)


@torch.no_grad()
def run_overflow_and_padding(rank, world_size):
    whole = random_experts("dense", EXPERTS, HIDDEN, 32)
    x, weights, ids = random_tokens(6, EXPERTS, HIDDEN, seed=rank)
    for strategy in (FixedAllToAll(5), AllGather(5)):
        with pytest.raises(ValueError, match="has 6 tokens, but the strategy's capacity is 5"):
            share(whole, rank, world_size, strategy)(x, weights, ids)
    ids = torch.tensor([[0, 1], [0, 6], [2, 2], [5, 6], [3, 4], [4, 5]])  # rank 0 has 0 to 3, and each gets four tokens
    out = share(whole, rank, world_size, FixedAllToAll(3, overflow="nan"))(x, weights, ids)
    torch.testing.assert_close(out[:4], whole(x, weights, ids)[:4])
    assert out[4:].isnan().all()

    for strategy in ACROSS_RANKS:
        layer = share(whole, rank, world_size, strategy)
        spoilt = layer(x.index_fill(0, torch.tensor(0), torch.nan), weights, ids)
        assert_same_bits(spoilt[1:], layer(x, weights, ids)[1:])


def test_no_token_is_dropped_silently_or_spoilt_by_another():
    on_ranks(2, run_overflow_and_padding)


def run_exact_sizes(rank, world_size):
    placement = parallel.Placement(block_placement(8, 2), distributed.group.WORLD, None)
    ids = torch.tensor([[0, 1, 2], [3, 4, 5], [7, -1, 7]], dtype=torch.int32)
    x = torch.arange(3.0)[:, None] + 10 * rank
    work, _ = AllToAll().prepare(parallel.Tokens(x, None, torch.ones(3, 3), ids, FP32), placement)
    assert work.hidden_states.flatten().tolist() == [[0, 1, 10, 11], [1, 2, 11, 12]][rank]


def test_a_token_goes_once_to_each_rank_that_needs_it():
    on_ranks(2, run_exact_sizes)


def gradients(layer, x, weights, ids):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    return torch.autograd.grad(layer(x, weights, ids).square().sum(), [x, weights, *layer.parameters()])


def run_gradients(rank, world_size):
    batches = [awkward_tokens(other) for other in range(world_size)]
    rows, own = slice(sum(TOKENS[:rank]), sum(TOKENS[: rank + 1])), list(block_placement(EXPERTS, world_size)[rank])
    for format, on_input in (("dense", False), ("dense", True), ("int4", False)):
        whole = random_experts(format, EXPERTS, HIDDEN, 32, apply_router_weight_on_input=on_input)
        of_x, of_weights, *of_parameters = gradients(whole, *map(torch.cat, zip(*batches, strict=True)))
        expected = [of_x[rows], of_weights[rows], *(gradient[own] for gradient in of_parameters)]
        for strategy, chunk_size in itertools.product(ACROSS_RANKS, (None, 4)):
            got = gradients(share(whole, rank, world_size, strategy, chunk_size=chunk_size), *batches[rank])
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, msg=f"{{}}\n{strategy}".format)
        got = gradients(TensorParallel(parallel.tensor_shard(whole, rank, world_size)), *batches[0])
        torch.testing.assert_close(got[:2], gradients(whole, *batches[0])[:2], rtol=1e-4, atol=1e-4)


def test_gradients_cross_ranks():
    on_ranks(4, run_gradients)


def run_compiled(rank, world_size):
    whole = random_experts("dense", EXPERTS, HIDDEN, 32)
    layers = [share(whole, rank, world_size, strategy) for strategy in (AllGather(9), Batched(FixedAllToAll(9)))]
    for layer in (*layers, TensorParallel(parallel.tensor_shard(whole, rank, world_size))):
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        tokens = awkward_tokens(0 if isinstance(layer, TensorParallel) else 3 * rank)
        torch.testing.assert_close(gradients(compiled, *tokens), gradients(layer, *tokens))

    torch.compiler.reset()
    layer = share(whole, rank, world_size, FixedAllToAll(9), quantize="fp8-token")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for count in (6 + rank, 2, 9 - rank):
            tokens = awkward_tokens(rank, count)
            for tensor in tokens:
                torch._dynamo.mark_dynamic(tensor, 0)
            torch.testing.assert_close(compiled(*tokens), layer(*tokens))


def test_fixed_capacities_compile_to_one_graph():
    on_ranks(2, run_compiled)


@torch.no_grad()
def run_whole_layer(rank, world_size):
    whole, x = random_experts("dense", EXPERTS, HIDDEN, 32), awkward_tokens(3 * rank)[0]
    torch.manual_seed(0)
    router, shared = torch.randn(EXPERTS, HIDDEN), torch.nn.Linear(HIDDEN, HIDDEN)

    def layer(experts):
        return moe_ops.MoE(router, experts, 2, shared, scale=2.5)

    torch.testing.assert_close(layer(share(whole, rank, world_size))(x), layer(whole)(x))
    x = awkward_tokens(0)[0]
    sharded = TensorParallel(parallel.tensor_shard(whole, rank, world_size))
    torch.testing.assert_close(layer(sharded)(x), layer(whole)(x))


def test_biases_the_routed_scale_and_the_shared_expert_count_once():
    on_ranks(2, run_whole_layer)


@torch.no_grad()
def run_transformers(rank, world_size, folder, ids, expected):
    import transformers

    import moe_ops.hf  # noqa: F401 (registers the implementation)

    config = transformers.distributed.DistributedConfig(tp_size=world_size, enable_expert_parallel=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=config, experts_implementation="moe_ops"
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
    assert {event.input_shapes[1][0] for event in profile.events() if event.name == "moe::fused_experts"} == {2}


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would want a GPU for each rank")
def test_the_expert_parallel_plan_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(**sizes, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.save_pretrained(tmp_path)
    ids = torch.tensor([[5, 9, 33, 2, 60, 17, 41]])
    on_ranks(2, run_transformers, tmp_path, ids, model(ids).logits.detach())


def test_torchrun_starts_the_example():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "examples/expert_parallel.py"]
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("off by")) == (0, 4), done.stderr


@torch.no_grad()
def test_one_device_needs_no_process_group(device):
    whole, tokens = random_experts("int4", EXPERTS, HIDDEN, 32).to(device), awkward_tokens(0, device=device)
    for strategy in (None, Batched()):
        torch.testing.assert_close(ExpertParallel(whole, strategy=strategy)(*tokens), whole(*tokens))


def test_parts_that_cannot_work_together_are_refused():
    fused = random_experts("dense", EXPERTS, HIDDEN, 32)
    loop, plain = LoopExperts(fused.w1, fused.w2), LoopExperts(fused.w1, fused.w2)
    plain.supports = parallel.Support()
    for experts, options, reason in (
        (loop, {"strategy": Batched()}, "delivers the batched format, but LoopExperts takes standard only"),
        (loop, {"apply_router_weight_on_input": True}, "LoopExperts does not support apply_router_weight_on_input"),
        (plain, {"strategy": AllToAll()}, "LoopExperts cannot apply an expert_map"),
        (plain, {"quantize": "fp8-token"}, "LoopExperts does not support quantize='fp8-token'"),
        (plain, {"chunk_size": 4}, "LoopExperts does not support chunk_size"),
        (fused, {"strategy": AllGather()}, "AllGather needs a process group"),
        (fused, {"quantize": "int4"}, "quantize must be"),
        (fused, {"chunk_size": 0}, "chunk_size must be positive"),
        (fused, {"placement": [[0], [1]]}, "a list for each of 1 ranks"),
        (fused, {"placement": [[0, 1, 2, 3, 4, 5, 5]]}, "each expert from 0 to 6 once"),
        (fused, {"placement": [[0, 1]]}, "holds 7 experts"),
    ):
        with pytest.raises(ValueError, match=reason):
            ExpertParallel(experts, **options)
    for build, reason in (
        (lambda: Batched(Batched()), "batched already"),
        (lambda: FixedAllToAll(0), "capacity must be positive"),
        (lambda: AllGather(0), "capacity must be positive"),
        (lambda: FixedAllToAll(4, "drop"), "overflow must be"),
        (lambda: TensorParallel(fused), "needs a process group"),
    ):
        with pytest.raises(ValueError, match=reason):
            build()
    for arguments, name in (([Local()], "group"), ([None, Local], "strategy"), ([None, "local"], "strategy")):
        with pytest.raises(TypeError, match=f"^{name} must be"):
            ExpertParallel(fused, *arguments)


def test_bad_tokens_are_refused_before_they_travel():
    layer = ExpertParallel(random_experts("dense", EXPERTS, HIDDEN, 32), quantize="fp8-token")
    x, weights, ids = awkward_tokens(0)
    with pytest.raises(ValueError, match="topk_weights must have shape"):
        layer(x, weights[:2], ids)
    with pytest.raises(ValueError, match="needs a gradient"):
        layer(x.requires_grad_(), weights, ids)


@pytest.fixture(scope="class")
def nccl():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK["NCCL_SOCKET_IFNAME"])
        store, device = distributed.HashStore(), torch.device("cuda", 0)
        distributed.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
        yield
        distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.usefixtures("nccl")
class TestOverNccl:
    @pytest.fixture
    def whole(self):
        return random_experts("dense", EXPERTS, HIDDEN, 32, dtype=BF16).cuda()

    @pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
    @torch.no_grad()
    def test_every_strategy(self, whole, strategy):
        for count, (quantize, tolerance) in itertools.product((9, 0), ((None, 0.03), ("fp8-group", 0.25))):
            tokens = awkward_tokens(0, count, dtype=BF16, device="cuda")
            got = ExpertParallel(whole, strategy=strategy, quantize=quantize)(*tokens)
            assert got.shape == (count, HIDDEN)
            assert_rows_close(got, whole(*tokens), tolerance)

    @pytest.mark.parametrize("strategy", [AllGather(), AllToAll(), Batched(FixedAllToAll(9))], ids=str)
    def test_gradients(self, whole, strategy):
        tokens = awkward_tokens(0, dtype=BF16, device="cuda")
        got = gradients(ExpertParallel(whole, strategy=strategy), *tokens)
        for gradient, expected in zip(got, gradients(whole, *tokens), strict=True):
            assert (gradient - expected).norm() < 0.03 * expected.norm()

    @pytest.mark.parametrize(
        ("strategy", "is_compiled"),
        [*((strategy, False) for strategy in (*WITHOUT_SYNC, Batched(FixedAllToAll(9)))), (FixedAllToAll(9), True)],
        ids=str,
    )
    @torch.no_grad()
    def test_a_replay_follows_new_routing(self, whole, strategy, is_compiled):
        layer, tokens = ExpertParallel(whole, strategy=strategy), awkward_tokens(0, dtype=BF16, device="cuda")
        layer = torch.compile(layer, fullgraph=True) if is_compiled else layer
        graph, out = capture(lambda: layer(*tokens))
        for tensor, new in zip(tokens, random_tokens(9, EXPERTS, HIDDEN, 3, seed=5), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert_rows_close(out, whole(*tokens), 0.03)
        graph.reset()  # NCCL cannot shut down while a graph holds its work
