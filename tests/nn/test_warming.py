"""After `warm_up`, no token count compiles anything."""

import pytest
import torch
from reference import FP16, Backend, make_case

import moe_ops
from moe_ops import warming
from moe_ops.backends.triton.tiles import choose_block_m


@pytest.mark.parametrize("most", [1, 3, 100, 8192])
def test_its_token_counts_reach_every_tile_height(most):
    counts = warming.token_counts(most)
    assert (counts[0], counts[-1]) == (1, most)
    for experts, top_k in [(1, 1), (8, 2), (61, 22), (128, 8), (256, 8), (4096, 1)]:
        reached, possible = ({choose_block_m(n * top_k, experts) for n in ns} for ns in (counts, range(1, most + 1)))
        assert reached == possible


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="this Linear has none"):
        moe_ops.warm_up(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="max_tokens must be positive"):
        moe_ops.warm_up(make_case(Backend("auto", "cpu")).module(), max_tokens=0)


def test_it_finds_nested_layers_and_their_top_k():
    experts = make_case(Backend("auto", "cpu")).module()
    layer = moe_ops.MoE(torch.eye(4, 64), experts, top_k=3)
    assert list(warming._find_layers(torch.nn.Sequential(torch.nn.ReLU(), layer), None)) == [(layer, 3), (experts, 3)]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "format"), [("auto", "dense"), ("triton", "dense"), ("triton", "fp8-token")])
@torch.no_grad()
def test_nothing_compiles_afterwards(name, format, monkeypatch):
    from triton import knobs

    case = make_case(Backend(name, "cuda"), format, FP16, tokens=1000, experts=7, top_k=3, hidden=224)
    layer, compiled = moe_ops.MoE(torch.eye(7, 224).to(case.x), case.module(), top_k=3), []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"]))
    moe_ops.warm_up(layer, max_tokens=1000)
    assert compiled or name == "auto"
    compiled.clear()
    for tokens in (1, 2, 15, 16, 17, 33, 257, 1000):
        layer(case.x[:tokens])
    assert compiled == []
