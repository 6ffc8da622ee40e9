"""The CUDA back ends. `csrc/plan` makes every choice; Python holds the plan, and gives it memory and a stream."""

from .extension import describe
from .families import Family, choose, choose_gemm

streaming = Family("streaming")
ampere = Family("ampere")
hopper = Family("hopper")

__all__ = ["ampere", "choose", "choose_gemm", "describe", "hopper", "streaming"]
