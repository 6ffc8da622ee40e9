"""Transposed expert weights take the kernels' layout for inference, and transformers' own for training."""

import copy
import functools

import pytest
import tiny
import torch
import transformers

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
    """Asks for the layout of inference before the optimiser exists."""
    model = load(folder)
    lays_out = model.config._experts_implementation == "moe_ops"
    if lays_out:
        hf.lay_out(model)
    assert not lays_out or is_laid_out(model)
    optimizer = optimizer_class(model.parameters())
    if (folder / "optimizer.pt").exists():
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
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
        assert choice.backend in ("streaming", "ampere", "hopper"), choice


def one_step(prepare, device="cpu", order=torch.Tensor.contiguous):
    """The experts after `prepare` and a fused step, from momentum that was saved in some order."""
    model = tiny.gpt_oss(**SIZES, num_hidden_layers=1).to(device)
    model.set_experts_implementation("moe_ops")
    experts = model.model.layers[0].mlp.experts
    x, weights, ids = (tensor.to(device) for tensor in tiny.routed(3, 64, 4))
    optimizer = OPTIMIZERS["sgd"](stacks(model))
    for weight in stacks(model):
        optimizer.state[weight]["momentum_buffer"] = order(torch.randn(weight.shape).to(device))
    prepare(model, experts, (x, ids, weights))(x, ids, weights).sum().backward()
    optimizer.step()
    return model


def as_it_is(model, experts, inputs):
    return experts


def test_state_in_the_kernels_order_resumes():
    """As 0.1.0 saved it."""
    got = one_step(as_it_is, order=lambda state: state.mT.contiguous().mT)
    torch.testing.assert_close(stacks(got), stacks(one_step(as_it_is)))


def test_compiled_training_after_lay_out():
    def compiled(model, experts, inputs):
        hf.lay_out(model)
        assert is_laid_out(model)
        torch.compiler.reset()
        return torch.compile(experts, fullgraph=True, backend="eager")

    model = one_step(compiled)
    torch.testing.assert_close(stacks(model), stacks(one_step(as_it_is)))
    hf.lay_out(model)
    assert all(weight.is_contiguous() for weight in stacks(model))


@pytest.mark.gpu
def test_training_does_not_move_weights_from_under_a_graph():
    def captured(model, experts, inputs):
        with torch.no_grad():
            experts(*inputs)
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                experts(*inputs)
        return experts.train()

    model = one_step(captured, "cuda")
    assert is_laid_out(model)
    torch.testing.assert_close(stacks(model), stacks(one_step(as_it_is, "cuda")), atol=1e-4, rtol=1e-4)


HOOKS = """
import json, torch, moe_ops.hf

moe_ops.quantize(torch.ones(1, 8, 32), "int8")
tables = {name: table for name, table in vars(torch.nn.modules.module).items() if name.startswith("_global_")}
print(json.dumps([len(table) for name, table in tables.items() if "hooks" in name]))
"""


def test_importing_and_packing_leave_no_hook():
    assert set(tiny.python(HOOKS)) == {0}
