"""Compiles the Triton kernels that a call would launch, for a GPU that need not be there. Nothing is run.

Import it in a process where the interpreter is off.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import triton
from reference import Backend, make_case
from triton.backends.compiler import GPUTarget

import moe_ops.backends.triton
from moe_ops.backends.triton.tiles import Device

SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # KiB for one block


@contextlib.contextmanager
def compiling_for(capability):
    """Yields the list of compiled kernels, which grows by one at each launch."""
    device, kernels = Device(f"sm_{capability}", capability, SHARED_MEMORY[capability] * 1024), []

    def compile_only(kernel, programs, *arguments, **options):
        kernels.append(kernel.run(*arguments, grid=(programs,), warmup=True, **options))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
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
    return [(kernel.name, kernel.metadata.shared, kernel.asm["ptx"]) for kernel in kernels]
