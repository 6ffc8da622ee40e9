"""`moe-ops hub-build`, loaded by the `kernels` library into a process that has moe_ops already."""

import json

import pytest
import torch
from reference import Backend, assert_same_bits, make_case

import moe_ops
from moe_ops import cli, compat, hub

pytestmark = pytest.mark.filterwarnings("ignore:this moe_ops has no CUDA extension")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    cli.main(["hub-build", str(folder := tmp_path_factory.mktemp("hub"))])
    return folder


@pytest.fixture
def kernel(repository, device):
    return pytest.importorskip("kernels").get_local_kernel(repository, backend=device)


def test_the_build_has_operators_of_its_own(kernel, device):
    assert set(compat.__all__) < set(kernel.__all__)
    case = make_case(Backend("auto", device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = case.check(kernel.fused_experts(*case.arguments))
        assert_same_bits(got, case.run())
    operators = {event.name for event in profile.events() if event.name.endswith("::fused_experts")}
    assert operators == {"moe::fused_experts", f"{kernel.torch_library.registry.NAMESPACE}::fused_experts"}
    assert len(operators) == 2
    assert kernel.moe_ops.explain(*case.arguments) == moe_ops.explain(*case.arguments)


def test_the_build_compiles_trains_and_quantises(kernel, device):
    case = make_case(Backend("auto", device))

    def gradient(fused_moe, w2):
        x = case.x.clone().requires_grad_()
        return torch.autograd.grad(fused_moe(x, case.w1, w2, x[:, :4], 2, True).sum(), x)

    compiled = torch.compile(kernel.fused_moe, fullgraph=True, backend="aot_eager")
    got = gradient(compiled, kernel.moe_ops.quantize(case.w2, "int4-g32"))
    assert_same_bits(got, gradient(compat.fused_moe, moe_ops.quantize(case.w2, "int4-g32")))


def test_the_namespace_follows_the_files(tmp_path, monkeypatch):
    def build():
        hub.build(tmp_path)
        return json.loads((tmp_path / "build/torch-cpu/metadata.json").read_text())["id"]

    first, sources = build(), hub._sources()
    monkeypatch.setattr(hub, "_sources", lambda: sources | {"moe_ops/added.py": b""})
    assert build() != first
    monkeypatch.undo()
    assert build() == first
    assert not list(tmp_path.rglob("added.py"))


def test_a_build_replaces_nothing_of_others(tmp_path):
    (card := tmp_path / "README.md").write_text("mine")
    hub.build(tmp_path)
    assert card.read_text() == "mine"
    (other := tmp_path / "other/build/torch-cuda").mkdir(parents=True)
    with pytest.raises(SystemExit, match="holds another kernel"):
        cli.main(["hub-build", str(tmp_path / "other")])
    assert list(other.parent.iterdir()) == [other]
