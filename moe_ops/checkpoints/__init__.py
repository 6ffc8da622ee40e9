"""Reads experts from checkpoints on disk.

`files` opens a checkpoint, `layouts` lists how experts are named, and `layer` finds a layer's linears by them. One
reader for each quantisation method turns their tensors into a `Linear`, and `stack` packs those into the weights that
the operators take. A setting or a tensor that may bear on the result is either understood or refused by name.
"""

from .experts import read_experts
from .files import Checkpoint
from .layer import Layer, find_layers
from .others import OtherLinear, find_other_linears

__all__ = ["Checkpoint", "Layer", "OtherLinear", "find_layers", "find_other_linears", "read_experts"]
