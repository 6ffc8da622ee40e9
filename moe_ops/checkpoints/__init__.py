"""Reads experts from checkpoints on disk.

`files` opens a checkpoint and `layer` finds a layer's linears in it. One reader for each on-disk format turns a
linear's tensors into a `Linear`, and `stack` packs those into the weights that the operators take.
"""

from .experts import read_experts
from .files import Checkpoint
from .layer import Layer, find_layers
from .readers import find_quantized_linears, read_linear
from .stack import expand

__all__ = ["Checkpoint", "Layer", "expand", "find_layers", "find_quantized_linears", "read_experts", "read_linear"]
