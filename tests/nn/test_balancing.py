"""New layers, their routers' loads and losses, and the selection bias."""

from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from examples import train_from_scratch
from moe_ops import MoE
from moe_ops.nn import RouterOutput


def make(device="cpu", top_k=2, **options):
    torch.manual_seed(0)
    return MoE.create(32, 32, 8, top_k, device, **options), torch.randn(2, 9, 32, device=device)


def total_loss(layer, x):
    out, routing = layer(x, return_routing=True)
    return out.square().mean() + routing.load_balancing_loss() + routing.z_loss(), routing.tokens_per_expert()


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("is_padded", [False, True])
def test_losses_and_their_gradients_are_those_of_transformers(is_fused, is_padded, device):
    layer, x = make(device)
    if not is_fused:
        layer.experts.register_forward_hook(lambda *_: None)
    mask = (torch.arange(18, device=device).view(2, 9) % 4 > 0).long() if is_padded else None
    out, routing = layer(x, return_routing=True)
    torch.testing.assert_close(out, layer(x))

    logits = x.flatten(0, 1) @ layer.router.T
    real = logits[mask.flatten() > 0] if is_padded else logits
    assert routing.tokens_per_expert(mask).equal(real.topk(2).indices.flatten().bincount(minlength=8))
    got = [routing.load_balancing_loss(mask), routing.z_loss(mask)]
    wanted = [load_balancing_loss_func((logits,), 8, 2, mask) / 2, real.logsumexp(1).square().mean()]
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(sum(losses), layer.router) for losses in (got, wanted)))


def test_sigmoid_scores_are_normalised():
    logits = torch.tensor([[0.0, 2.0], [-200.0, -200.0]], dtype=torch.bfloat16)
    routing = RouterOutput(logits, torch.tensor([[1], [1]], dtype=torch.int32), "sigmoid")
    score = torch.tensor(2.0).sigmoid()
    torch.testing.assert_close(routing.load_balancing_loss(), score / (score + 0.5) + 0.5)


def test_padding_counts_for_nothing_whatever_it_holds():
    routing = RouterOutput(torch.full((3, 4), torch.nan), torch.zeros(3, 1, dtype=torch.int32), "softmax")
    mask = torch.zeros(3)
    assert routing.load_balancing_loss(mask) == routing.z_loss(mask) == routing.tokens_per_expert(mask).sum() == 0
    with pytest.raises(ValueError, match="mask must have a value for each of 3"):
        routing.z_loss(torch.ones(4))
    layer, x = make()
    assert layer(x[:0], return_routing=True)[1].load_balancing_loss() == 0


def test_the_router_of_one_expert_has_a_gradient():
    layer, x = make(top_k=1)
    layer(x).square().sum().backward()
    assert layer.router.grad.abs().max() > 1e-3
    assert (make(top_k=1, renormalize=True)[0].route(x[0])[0] == 1).all()


def test_a_new_layer_takes_the_options_of_its_experts():
    layer, x = make(activation="swigluoai", swiglu_limit=3.0, shared_size=32, dtype=torch.bfloat16, selection_bias=True)
    assert layer.experts.options == layer.shared_expert.options == {"swiglu_limit": 3.0}
    assert layer.bias.dtype == torch.float32 and 0.01 < layer(x.bfloat16()).std() < 1


def test_the_bias_evens_out_the_load_by_itself():
    layer, _ = make(scoring="sigmoid", selection_bias=True)
    x = torch.randn(256, 32) + 1
    loads = []
    with torch.no_grad():
        for _ in range(40):
            loads.append(layer(x, return_routing=True)[1].tokens_per_expert())
            layer.update_bias(loads[-1], rate=0.01)
    assert loads[0].max() > 2 * 64 and loads[-1].max() < 1.25 * 64


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="top_k 9 of 8"):
        make(top_k=9)
    with pytest.raises(ValueError, match="no selection bias"):
        make()[0].update_bias(torch.ones(8))
    with pytest.raises(ValueError, match="must have shape"):
        make(selection_bias=True)[0].update_bias(torch.ones(1))
    with pytest.raises(ValueError, match="must be float32"):
        make(bias=torch.zeros(8).bfloat16())[0].update_bias(torch.ones(8))


def test_one_graph_and_activation_checkpointing():
    """A graph without breaks has no host sync."""
    layer, x = make(selection_bias=True)
    wanted = total_loss(layer, x)
    gradient = torch.autograd.grad(wanted[0], layer.router)
    compiled = torch.compile(total_loss, fullgraph=True, backend="aot_eager")
    for got in (compiled(layer, x), checkpoint(total_loss, layer, x, use_reentrant=False)):
        torch.testing.assert_close((got, torch.autograd.grad(got[0], layer.router)), (wanted, gradient))
    torch.compile(layer.update_bias, fullgraph=True, backend="aot_eager")(torch.tensor([0, 2, 1, 1, 1, 1, 1, 1]), 0.5)
    assert layer.bias.tolist() == [0.5, -0.5, 0, 0, 0, 0, 0, 0]


@pytest.mark.gpu
def test_a_step_has_no_host_sync():
    layer, x = make("cuda", dtype=torch.bfloat16, selection_bias=True)
    try:
        for mode in ("default", "error"):  # the first step plans and compiles
            torch.cuda.set_sync_debug_mode(mode)
            loss, load = total_loss(layer, x.bfloat16())
            loss.backward()
            layer.update_bias(load)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.bias.any()


def test_the_example_learns(device):
    history = train_from_scratch.train(Path(train_from_scratch.__file__).read_bytes(), 81, device)
    losses, imbalances = zip(*history, strict=True)
    assert losses[-1] < 0.45 * losses[0] and min(imbalances[-3:]) < 1.5
