"""CUDA graphs, made by hand and by `reduce-overhead`, follow whatever their inputs hold at replay."""

import math

import pytest
import torch
from reference import FAST_FORMATS, ONE_OF_EACH_KIND, Backend, assert_same_bits, capture, make_case

import moe_ops

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("format", [*ONE_OF_EACH_KIND, "fp8-tensor", "fp8-static"])
def test_replay_follows_new_routing_and_new_weights(gpu_backend, format):
    for tokens in (1, 200):
        case, other = (make_case(gpu_backend, format, tokens=tokens, seed=seed) for seed in (0, 1))
        experts = case.module()
        graph, out = capture(lambda case=case, experts=experts: experts(case.x, case.weights, case.ids))
        graph.replay()
        case.check(out)
        case.x.copy_(other.x)
        case.ids.fill_(3)
        graph.replay()
        case.check(out)
        experts.load_state_dict(other.module().state_dict())
        graph.replay()
        case.replace(real=other.real).check(out)
        case.ids.fill_(-1)
        graph.replay()
        assert not out.any()


@pytest.mark.parametrize("format", FAST_FORMATS)
def test_chained_layers_wait_for_each_other(cuda_backend, format):
    """A kernel that is launched early must not read its input before the layer before it has written it."""
    for tokens in (1, 20, 200):
        case = make_case(cuda_backend, format, tokens=tokens, hidden=512, intermediate=256)

        def chain(wait=lambda: None, case=case):
            x = case.x.clone()
            for _ in range(3):
                case.replace(x=x).run(out=x)
                wait()
            return x

        graph, out = capture(chain)
        for _ in range(3):
            graph.replay()
        assert_same_bits(out, chain(torch.cuda.synchronize))


def test_a_graph_owns_its_scratch(gpu_backend):
    large = make_case(gpu_backend, tokens=4096)
    small = large.first(4)
    graph, out = capture(small.run)
    large.run()
    canaries = [torch.full((2**size,), math.pi, device="cuda") for size in range(6, 22) for _ in range(4)]
    graph.replay()
    small.check(out)
    assert (torch.cat(canaries) == math.pi).all()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_no_tokens(gpu_backend):
    graph, out = capture(make_case(gpu_backend, tokens=0).run)
    graph.replay()
    assert out.shape == (0, 64)


def test_a_new_token_count_can_first_appear_during_capture(gpu_backend):
    case = make_case(gpu_backend, tokens=7)
    case.first(6).run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.run()
    graph.replay()
    case.check(out)


@pytest.mark.parametrize(("format", "tokens"), [("dense", 1), ("int4-g32+zp", 200)])
@torch.no_grad()
def test_reduce_overhead_follows_new_routing(format, tokens):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    case = make_case(Backend("auto", "cuda"), format, tokens=tokens)
    layer = moe_ops.MoE(torch.eye(4, 64).to(case.x), case.module(), top_k=2)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for shift in range(5):
        x = case.x.roll(shift, 1)
        weights, ids = moe_ops.route(x[:, :4], 2)
        case.replace(x=x, weights=weights, ids=ids).check(compiled(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
