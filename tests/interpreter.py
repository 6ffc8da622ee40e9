"""Runs Triton kernels on CPU tensors.

Triton's interpreter holds bf16 and FP8 values as integers, and is silently wrong when it rounds or multiplies them.
`enable` sends those operations through torch.
"""

import dataclasses
import os
import sys

import numpy as np
import torch

NARROW_FLOATS = {"bf16": (torch.bfloat16, np.uint16), "fp8e4nv": (torch.float8_e4m3fn, np.uint8)}


def enable():
    """Call this before anything imports Triton, which decides on import whether its own functions are interpreted."""
    if "triton.language" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("interpreter.enable() must be called before triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    def widen(handle):
        if handle.dtype.scalar.name not in NARROW_FLOATS:
            return handle.data
        dtype, bits = NARROW_FLOATS[handle.dtype.scalar.name]
        return torch.from_numpy(np.array(handle.data).view(bits)).view(dtype).float().numpy()

    def narrow(data, triton_type):
        if triton_type.name not in NARROW_FLOATS:
            return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(triton_type)), triton_type)
        dtype, bits = NARROW_FLOATS[triton_type.name]
        values = torch.from_numpy(np.array(data, dtype=np.float32))
        if dtype == torch.float8_e4m3fn:
            values = values.clamp(-448, 448)  # the GPU saturates
        rounded = values.to(dtype).view(torch.uint8 if bits is np.uint8 else torch.int16)
        return interpreter.TensorHandle(rounded.numpy().view(bits), triton_type)

    class Builder(interpreter.InterpreterBuilder):
        def cast_impl(self, source, target):
            return narrow(widen(source), target.scalar)

        def create_fp_to_fp(self, source, target, rounding):
            return self.cast_impl(source, target)

        def binary_op(self, left, right, op):
            if left.dtype.scalar.name not in NARROW_FLOATS:
                return super().binary_op(left, right, op)
            result = op(widen(left), widen(right))
            return narrow(result, interpreter.tl.int1 if result.dtype == bool else left.dtype.scalar)

        def create_dot(self, left, right, total, *precision):
            """In float64, so that a row's bits do not depend on which BLAS routine the tile's shape selects."""
            product = widen(left).astype(np.float64) @ widen(right).astype(np.float64)
            return narrow(product + total.data, total.dtype.scalar)

        def get_bf16(self, value):
            return narrow(np.array([value]), interpreter.tl.bfloat16)

    builder = interpreter.interpreter_builder
    builder.__class__ = Builder
    # For speed: nothing reads the overflow checks, and a launch has already patched the language for its callees.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang(interpreter.tl.standard.cdiv.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    np.seterr(all="ignore")  # masked lanes may overflow, as they do on a GPU
