"""The `gpu` mark, and fixtures that run one test on every back end.

`-m gpu` leaves out what runs on the CPU, and `-k hopper`, `-k triton` or `-k cpu-avx2` picks one back end.
"""

import os
from pathlib import Path

import interpreter
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    interpreter.enable()  # before moe_ops, whose FLOP formulas make PyTorch import Triton

from reference import Backend  # noqa: E402

from moe_ops import dispatch  # noqa: E402
from moe_ops.backends import cpu, plans  # noqa: E402
from moe_ops.backends.choose import backward_backend, choose_gemm, load  # noqa: E402

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "streaming", "ampere", "hopper")]
TRITON = GPU_BACKENDS[0] if HAS_GPU else "triton"
CPU_BACKENDS = [] if cpu.unavailable() else [f"cpu-{isa}" for isa in cpu.library().instruction_sets()]

os.environ["MOE_OPS_TUNING"] = str(Path(__file__).with_name("absent.json"))  # whatever this machine has tuned
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=40, help="how many random layers test_property.py draws")
    parser.addoption("--all-combinations", action="store_true", help="in test_parallel.py, not a covering subset")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")


def pytest_runtest_setup(item):
    if not HAS_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (ValueError, AssertionError) as error:
        if "for Turing, which has no bfloat16" in str(error):
            pytest.skip("Turing's CUDA kernels take only float16")
        raise


def _backend(name):
    if name in ("ampere", "hopper") and (reason := load(name).unavailable()) and "extension" not in reason:
        pytest.skip(reason)
    return Backend(name, "cuda" if HAS_GPU and name != "torch" else "cpu")


def _cpu_backend(request, name):
    """The CPU kernel on one instruction set, until the test ends."""
    request.getfixturevalue("monkeypatch").setenv("MOE_OPS_CPU_ISA", name.removeprefix("cpu-"))
    dispatch.forget_plans()
    request.addfinalizer(dispatch.forget_plans)
    return Backend("cpu", "cpu")


@pytest.fixture(params=["torch", *CPU_BACKENDS, TRITON, *GPU_BACKENDS[1:]])
def backend(request):
    """Each back end's name and device. Without a GPU, Triton is interpreted."""
    return _cpu_backend(request, request.param) if request.param in CPU_BACKENDS else _backend(request.param)


@pytest.fixture(params=CPU_BACKENDS)
def cpu_backend(request):
    return _cpu_backend(request, request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    return _backend(request.param)


@pytest.fixture(params=GPU_BACKENDS[1:])
def cuda_backend(request):
    return _backend(request.param)


@pytest.fixture(params=["torch", *CPU_BACKENDS, TRITON])
def general_backend(request, monkeypatch):
    """The back ends of `route`, `sort_tokens`, `grouped_mm` and `combine`, which go by the device alone."""
    if request.param in CPU_BACKENDS:
        yield _cpu_backend(request, request.param)
        return
    if request.param == "torch":
        monkeypatch.setattr(plans, "choose_gemm", lambda call: choose_gemm(call._replace(backend="torch")))
    if request.param == "triton" and not HAS_GPU:
        monkeypatch.setattr(dispatch, "general_backend", lambda device: load("triton"))
        monkeypatch.setattr(dispatch, "backward_backend", lambda grad, *_: backward_backend(grad, "triton"))
        monkeypatch.setattr(plans, "choose_gemm", lambda call: choose_gemm(call._replace(backend="triton")))
    dispatch.forget_plans()
    yield _backend(request.param)
    dispatch.forget_plans()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
