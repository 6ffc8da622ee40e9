"""Compiles the Triton kernels that a call would launch, for a GPU that need not be there. Nothing is run.

Import it in a process where the interpreter is off. As a script it compiles each kernel once, which is how CI tries
the newest release of Triton.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from reference import BF16, FP16, Backend, make_case
from triton.backends.compiler import GPUTarget

import moe_ops.backends.triton.lora
from moe_ops.backends import triton as backend
from moe_ops.backends.triton import cache, wna16
from moe_ops.backends.triton.sorting import MAX_ONE_LAUNCH_SLOTS
from moe_ops.backends.triton.tiles import Device
from moe_ops.contract import Routing

GFX942 = 0  # ROCm's GPUs have no compute capability
SHARED_MEMORY = {GFX942: 64, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # KiB for one block


@contextlib.contextmanager
def compiling_for(capability):
    """Yields the list of compiled kernels, which grows by one at each launch."""
    device, kernels = Device(f"sm_{capability}", capability, SHARED_MEMORY[capability] * 1024), []
    target = GPUTarget("hip", "gfx942", 64) if capability == GFX942 else GPUTarget("cuda", capability, 32)

    def compile_only(kernel, programs, *arguments, **options):
        kernels.append(kernel.run(*arguments, grid=(programs,), warmup=True, **options))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    moe_ops.dispatch.forget_plans()
    with contextlib.ExitStack() as patches:
        for module in [m for name, m in sys.modules.items() if name.startswith("moe_ops.backends.triton.")]:
            for name, value in (("launch", compile_only), ("describe_device", lambda _: device)):
                if hasattr(module, name):
                    patches.enter_context(mock.patch.object(module, name, value))
        yield kernels


def compile_layer(capability, format, dtype, tokens, trains):
    """The name, shared memory and PTX of each kernel of a forward pass, and of a backward pass if it `trains`."""
    sizes = {"experts": 2, "hidden": 1024, "intermediate": 1024}
    case = make_case(Backend("triton", "cpu"), format, dtype, tokens=tokens, **sizes)
    case.x.requires_grad_(trains)
    case.w1.requires_grad_(trains)
    with compiling_for(capability) as kernels:
        out = case.run()
        if trains:
            out.backward(out.detach())
    return _describe(kernels)


def compile_lora(capability, dtype, rank):
    """The same for the low-rank steps alone."""
    case = make_case(Backend("triton", "cpu"), "dense", dtype, experts=2, hidden=512, intermediate=256, bias=True)
    loras = []
    for experts, outputs, inputs in (case.w1.shape, case.w2.shape):
        shapes = (experts, rank, inputs), (experts, outputs, rank)
        loras.append([torch.zeros(shape, requires_grad=True) for shape in shapes])
    with compiling_for(capability) as kernels, contextlib.ExitStack() as patches:
        for module in (backend.gemm, backend.gemm_dgrad, backend.sorting, backend.reductions):
            patches.enter_context(mock.patch.object(module, "launch"))
        out = moe_ops.lora_experts(*case.arguments, *loras, backend="triton", **case.options)
        out.backward(out.detach())
    return _describe(kernels)


def compile_others(capability):
    """The same for the kernels that no layer above reaches."""
    logits = torch.zeros(4, 64)
    weights, ids = torch.zeros(4, 2), torch.zeros(4, 2, dtype=torch.int32)
    offsets = torch.zeros(3, dtype=torch.int32)
    with compiling_for(capability) as kernels:
        backend.route(logits, logits[0], Routing(2, "sigmoid", num_groups=8, top_groups=4), weights, ids)
        backend.sort_tokens(ids.new_zeros(MAX_ONE_LAUNCH_SLOTS, 2), 64, None)
        backend.sum_segments(logits, offsets, None, 1, None, logits.dtype)
        backend.dot_rows(logits, logits, ids)
        table = torch.zeros(2, 8, dtype=torch.int64)
        maps, misses = cache.look_up(ids, table, table[0], 4, True)
        cache.copy_misses([logits], [logits], maps[0], misses[0])
        codes = torch.zeros(2, 64, 64, dtype=torch.uint8)
        wna16.convert_wna16(codes, torch.zeros(2, 64, 4, dtype=BF16), None, ids, None, 4, True)
    return _describe(kernels)


def _describe(kernels):
    return [(kernel.name, kernel.metadata.shared, kernel.asm.get("ptx", "")) for kernel in kernels]


if __name__ == "__main__":
    for label, capability in (("sm_90", 90), ("gfx942", GFX942)):
        compiled = [
            *compile_layer(capability, "dense", BF16, 2000, True),
            *compile_layer(capability, "int4-g128+zp", FP16, 200, True),
            *compile_layer(capability, "fp8-b128x128-group", BF16, 20, False),
            *compile_layer(capability, "mxfp4", BF16, 3, False),
            *compile_lora(capability, BF16, 16),
            *compile_others(capability),
        ]
        assert max(shared for _, shared, _ in compiled) <= 1024 * SHARED_MEMORY[capability]
        names = sorted({name for name, *_ in compiled})
        print(f"Triton {triton.__version__} compiles for {label}: {', '.join(names)}")
