"""Tile choice: pure functions from a layer's shape and a device's limits to launch settings.

The token count enters only through `Layer.block_m`, which has four values, so a layer compiles four times at most.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from ...contract import Format

# Each tile height serves up to this many slots an expert, on average. Popular experts get about twice the average,
# and an expert that spills into a second tile has its weights read again.
HEIGHTS = {16: 6, 32: 14, 64: 56, 128: math.inf}
INVARIANT_HEIGHT = 64  # a compromise between one token and many
INPUT_GROUP = 128  # inputs that share a scale in the "group" scheme


class Device(NamedTuple):
    name: str
    capability: int  # 90 for sm_90; 0 on ROCm
    shared_memory: int  # bytes that one block can have


class Projection(NamedTuple):
    format: Format
    outputs: int
    inputs: int
    itemsize: int  # of the activations


class Layer(NamedTuple):
    first: Projection
    second: Projection
    block_m: int


class Tile(NamedTuple):
    block_m: int  # slots
    block_n: int  # outputs; gate and up rows both count
    block_k: int  # inputs in one step
    num_warps: int
    num_stages: int
    weights_first: bool = False  # weights are the left operand, which Hopper can take from registers


class OuterTile(NamedTuple):
    block_m: int  # columns of the operand that is gathered
    block_n: int  # columns of the other
    block_k: int  # slots in one step
    num_warps: int
    num_stages: int
    run: int = 1  # tiles that one program computes


class Tiles(NamedTuple):
    first: Tile
    second: Tile


def tile_height(slots: int, experts: int) -> int:
    return next(height for height, most in HEIGHTS.items() if slots <= most * experts)


def forward_height(slots: int, experts: int, second: Projection, device: Device) -> int:
    """A tall FP8 tile takes all of a multiprocessor's registers, so nothing hides the start and end of a short sum."""
    height = tile_height(slots, experts)
    is_short_fp8 = second.format.kind == "fp8" and second.inputs <= 2048 and rounds_inputs(second, device)
    return min(height, 64) if is_short_fp8 else height


def layer_key(layer: Layer, device: Device) -> str:
    projections = (f"{p.format} {p.outputs}x{p.inputs}" for p in (layer.first, layer.second))
    return ", ".join((device.name, *projections, f"{8 * layer.first.itemsize}-bit", f"{layer.block_m} slots"))


def choose_tiles(layer: Layer, device: Device, tuning: Mapping[str, Tiles]) -> Tiles:
    tuned = tuning.get(layer_key(layer, device))
    if tuned is None:
        return Tiles(*(choose_tile(p, layer.block_m, device) for p in (layer.first, layer.second)))
    if tuned not in list_tiles(layer, device):
        raise ValueError(f"the tuning record for '{layer_key(layer, device)}' has tiles that it cannot run: {tuned}")
    return tuned


def list_tiles(layer: Layer, device: Device) -> list[Tiles]:
    """What tuning may try: the default, then each other choice for both projections at once, and for each alone."""
    default = choose_tiles(layer, device, {})
    found = [default]
    for block_n, block_k, num_stages in ((64, 128, 4), (128, 64, 3), (128, 64, 5), (128, 128, 3), (256, 64, 4)):
        first, second = (
            _fit(tile._replace(block_n=block_n, block_k=block_k, num_stages=num_stages), projection, device)
            for tile, projection in zip(default, (layer.first, layer.second), strict=True)
        )
        found += [Tiles(first, second), Tiles(first, default.second), Tiles(default.first, second)]
    return list(dict.fromkeys(found))


def rounds_inputs(projection: Projection, device: Device) -> bool:
    """Whether a product runs in 8 bits. Even for a few tokens, that is faster than expanding the weights."""
    format = projection.format
    if not format.activations or format.group_size % 32:
        return False
    return device.capability >= 89 if format.kind == "fp8" else device.capability >= 80 or device.capability == 0


def choose_tile(projection: Projection, block_m: int, device: Device) -> Tile:
    is_rounded = rounds_inputs(projection, device)
    if not is_rounded and (projection.itemsize == 4 or 0 < device.capability < 80):
        tile = Tile(block_m, 64, 32, 4, 2)  # no tensor cores: each thread holds its operands in registers
    elif is_rounded and block_m == 128 and projection.format.kind == "fp8":
        tile = Tile(block_m, 128, 128, 8, 4)  # its registers leave room for no other program, so stages are free
    elif is_rounded:  # a stage that a short sum never fills would only keep other programs off the multiprocessor
        tile = Tile(block_m, 128, 128, 4, 3 if projection.inputs > 256 else 2, block_m < 64)
    elif projection.format.kind != "dense" and block_m == 16:
        tile = Tile(block_m, 64, 128, 4, 4, True)
    elif projection.format.kind != "dense":
        tile = Tile(block_m, 128, 128 if block_m < 64 else 64, 4, 3, True)
    elif block_m < 64:
        tile = Tile(block_m, 64, 128, 4, 4)
    elif block_m == 128 and projection.outputs > 128 and device.capability >= 90:
        tile = Tile(block_m, 256, 64, 8, 4)
    else:
        tile = Tile(block_m, 128, 64, 4, 3)
    return _fit(tile, projection, device)


@functools.cache
def choose_back_tile(projection: Projection, block_m: int, device: Device) -> Tile:
    """For the product with a weight's transpose: `block_n` counts its inputs, and `block_k` its outputs."""
    format = projection.format._replace(activations="")  # gradients are never rounded to 8 bits
    transposed = Projection(format, projection.inputs, projection.outputs, projection.itemsize)
    return choose_tile(transposed, block_m, device)._replace(weights_first=False)


def choose_outer_tile(itemsize: int, device: Device) -> OuterTile:
    if itemsize == 4 or 0 < device.capability < 80:
        return OuterTile(64, 64, 16, 4, 2)
    if device.capability < 90 or device.shared_memory < 200 * 1024:
        return OuterTile(128, 128, 32, 4, 3)
    return OuterTile(128, 256, 64, 8, 4 if device.capability == 90 else 3, 4)


def shared_memory(tile: Tile, projection: Projection, device: Device) -> int:
    """An upper bound on the bytes that a product takes: its pipeline's stages, and one tile of expanded weights."""
    format, is_rounded = projection.format, rounds_inputs(projection, device)
    input_size = 1 if is_rounded else projection.itemsize
    weight_size = projection.itemsize if format.kind == "dense" else 0.5 if format.is_packed else 1
    stage = tile.block_k * (tile.block_m * input_size + tile.block_n * weight_size)
    if format.kind == "dense":
        return int(tile.num_stages * stage)
    scales = 4 * (tile.block_m + tile.block_n * tile.block_k // math.gcd(format.group_size, tile.block_k))
    expanded = 0 if is_rounded else tile.block_n * tile.block_k * input_size
    return int(tile.num_stages * (stage + scales) + expanded)


def _fit(tile: Tile, projection: Projection, device: Device) -> Tile:
    """Shrink a tile to the format's groups, to the registers and to shared memory."""
    sums = 1
    if rounds_inputs(projection, device):  # a step lies within one group of inputs and of weights
        tile = tile._replace(block_k=math.gcd(tile.block_k, INPUT_GROUP, projection.format.group_size))
        sums = 2 if projection.format.kind == "fp8" else 1  # each step is summed apart
    while tile.block_m * tile.block_n * sums > 128 * 256:
        tile = tile._replace(block_n=tile.block_n // 2)
    while shared_memory(tile, projection, device) > device.shared_memory:
        if tile.num_stages > 3 or (tile.num_stages > 2 and tile.block_k == 32):
            tile = tile._replace(num_stages=tile.num_stages - 1)
        elif tile.block_n > 128 or tile.block_k == 32:
            tile = tile._replace(block_n=tile.block_n // 2)
        else:
            tile = tile._replace(block_k=tile.block_k // 2)
    # A sum of two steps is mostly waiting, which more programs on a multiprocessor hide better than more warps.
    most_for_four = 128 * 128 if sums > 1 and projection.inputs <= 256 else 64 * 128
    return tile._replace(num_warps=8 if tile.block_m * tile.block_n * sums > most_for_four else 4)
