"""Transposed expert weights take the kernels' layout for inference, and transformers' own for training."""

import copy
import functools

import pytest
import tiny
import torch
import transformers
from torch.nn.modules import module as torch_module

import moe_ops
from moe_ops import hf
from moe_ops.hf.layout import find_experts

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2}
OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-4, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=1e-4, fused=True),
}


def load_plainly(folder, implementation="moe_ops", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation=implementation, **options)


def stacks(model):
    return [weight for module in find_experts(model).values() for weight in (module.gate_up_proj, module.down_proj)]


def is_laid_out(model):
    return all(weight.mT.is_contiguous() for weight in stacks(model))


def resume(load, folder, optimizer_class, steps):
    """Asks for the layout of inference before the optimiser exists, and between each backward pass and its step."""
    model = load(folder)
    lays_out = model.config._experts_implementation == "moe_ops"
    infer = (lambda *unused: hf.lay_out(model)) if lays_out else lambda *unused: None
    infer()
    assert not lays_out or is_laid_out(model)
    optimizer = optimizer_class(model.parameters())
    if (folder / "optimizer.pt").exists():
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    optimizer.register_step_pre_hook(infer)
    tiny.train(model, optimizer, steps)
    model.save_pretrained(folder / "next")
    torch.save(optimizer.state_dict(), folder / "next" / "optimizer.pt")
    return model


@pytest.mark.parametrize(
    ("model_type", "load", "optimizer"),
    [("gpt_oss", load_plainly, name) for name in OPTIMIZERS] + [("llama4_text", hf.from_pretrained, "adamw")],
)
def test_optimizer_state_passes_to_and_from_transformers(model_type, load, optimizer, tmp_path):
    start = tiny.build(model_type, **SIZES, head_dim=32, num_key_value_heads=2, intermediate_size_mlp=32)
    theirs, moves = functools.partial(load_plainly, implementation="eager"), []
    for name, loaders in (("mixed", (theirs, load, theirs)), ("theirs", (theirs,) * 3)):
        start.save_pretrained(folder := tmp_path / name)
        for loader in loaders:
            model, folder = resume(loader, folder, OPTIMIZERS[optimizer], 1), folder / "next"
        before, after = tiny.stacks(start), tiny.stacks(model)
        moves.append(torch.cat([(after[key] - before[key]).flatten() for key in before]))
    tiny.assert_same(*moves, 1e-2)


@pytest.mark.parametrize("load", [load_plainly, hf.from_pretrained])
def test_the_first_inference_call_on_a_gpu_lays_weights_out(load, device, tmp_path):
    tiny.gpt_oss(**SIZES).save_pretrained(tmp_path)
    model = load(tmp_path, dtype=torch.float16, device_map=device)
    parameters, values = list(model.parameters()), copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        model(torch.tensor([tiny.TOKENS], device=device))
    assert is_laid_out(model) == (device == "cuda") and all(
        a is b for a, b in zip(parameters, model.parameters(), strict=True)
    )
    torch.testing.assert_close(model.state_dict(), values, atol=0, rtol=0)
    if device == "cuda":
        w1, w2 = (weight.detach().mT for weight in stacks(model)[:2])
        ids = torch.tensor([[0, 1]], device=device)
        choice = moe_ops.explain(w1.new_ones(1, 64), w1, w2, ids.float(), ids, "swigluoai")
        assert choice.backend in ("streaming", "hopper"), choice


def test_lay_out_and_compiled_training():
    model = tiny.gpt_oss(**SIZES, num_hidden_layers=1)
    model.set_experts_implementation("moe_ops")
    hf.lay_out(model)
    assert is_laid_out(model)
    experts = model.model.layers[0].mlp.experts
    x, weights, ids = tiny.routed(3, 64, 4)
    torch.compiler.reset()
    torch.compile(experts, backend="aot_eager")(x, ids, weights).sum().backward()
    hf.lay_out(model)
    assert all(weight.is_contiguous() and weight.grad.is_contiguous() and weight.grad.any() for weight in stacks(model))


@pytest.mark.gpu
def test_training_does_not_move_weights_from_under_a_graph():
    model = tiny.gpt_oss(**SIZES).cuda()
    model.set_experts_implementation("moe_ops")
    experts = model.model.layers[0].mlp.experts
    x, weights, ids = (tensor.cuda() for tensor in tiny.routed(3, 64, 4))
    with torch.no_grad():
        wanted = experts(x, ids, weights)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            experts(x, ids, weights)
    with pytest.raises(RuntimeError, match="training=True"):
        experts(x, ids, weights)
    hf.lay_out(model, training=True)
    tiny.assert_same(experts(x, ids, weights), wanted)


def test_importing_leaves_no_hook():
    hooks = [value for name, value in vars(torch_module).items() if name.startswith("_global_") and "hooks" in name]
    assert hooks and not any(hooks)
