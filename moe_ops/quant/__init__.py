"""Weight formats: quantise, pack and dequantise."""

from .rounding import quantize
from .weight import QuantizedWeight

__all__ = ["QuantizedWeight", "quantize"]
