"""Tile choice: pure functions from a layer's shape and a device's limits to launch settings.

The token count enters only through `Layer.block_m`, which has four values, so a layer compiles four times at most.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from ...contract import Format

# Each `block_m` serves up to this many slots an expert, on average. Popular experts get about twice the average,
# and an expert that spills into a second tile has its weights read again.
BLOCK_MS = {16: 6, 32: 14, 64: 56, 128: math.inf}
INVARIANT_BLOCK_M = 64  # a compromise between one token and many
INPUT_GROUP = 128  # inputs that share a scale in the "group" scheme
_MAX_INT8_INPUTS = 2**17  # past which a sum of int8 products can overflow int32


class Device(NamedTuple):
    name: str
    capability: int  # 90 for sm_90; 0 on ROCm
    shared_memory: int  # bytes that one block can have


class Gemm(NamedTuple):
    format: Format
    outputs: int
    inputs: int
    itemsize: int  # of the activations


class Layer(NamedTuple):
    first: Gemm
    second: Gemm
    block_m: int


class Tile(NamedTuple):
    block_m: int  # slots
    block_n: int  # outputs; gate and up rows both count
    block_k: int  # inputs
    num_warps: int
    num_stages: int
    swap_ab: bool = False  # weights are the A operand, which wgmma can take from registers


class WgradTile(NamedTuple):
    block_m: int  # columns of the operand that is gathered
    block_n: int  # columns of the other
    block_k: int  # slots
    num_warps: int
    num_stages: int
    run: int = 1  # tiles that one program computes


class Tiles(NamedTuple):
    first: Tile
    second: Tile


def choose_block_m(slots: int, experts: int) -> int:
    return next(block_m for block_m, most in BLOCK_MS.items() if slots <= most * experts)


def choose_forward_block_m(slots: int, experts: int, second: Gemm, device: Device) -> int:
    """A tall FP8 tile takes all of an SM's registers, so nothing hides the start and end of a short sum."""
    block_m = choose_block_m(slots, experts)
    is_short_fp8 = second.format.is_fp8 and second.inputs <= 2048 and quantizes_inputs(second, device)
    return min(block_m, 64) if is_short_fp8 else block_m


def layer_key(layer: Layer, device: Device) -> str:
    gemms = (f"{p.format} {p.outputs}x{p.inputs}" for p in (layer.first, layer.second))
    return ", ".join((device.name, *gemms, f"{8 * layer.first.itemsize}-bit", f"{layer.block_m} slots"))


def choose_tiles(layer: Layer, device: Device, tuning: Mapping[str, Tiles]) -> Tiles:
    tuned = tuning.get(layer_key(layer, device))
    if tuned is None:
        return Tiles(*(choose_tile(p, layer.block_m, device) for p in (layer.first, layer.second)))
    if tuned not in list_tiles(layer, device):
        raise ValueError(f"the tuning record for '{layer_key(layer, device)}' has tiles that it cannot run: {tuned}")
    return tuned


def list_tiles(layer: Layer, device: Device) -> list[Tiles]:
    """What tuning may try: the default, then each other choice for both GEMMs at once, and for each alone."""
    default = choose_tiles(layer, device, {})
    found = [default]
    for block_n, block_k, num_stages in ((64, 128, 4), (128, 64, 3), (128, 64, 5), (128, 128, 3), (256, 64, 4)):
        first, second = (
            _fit(tile._replace(block_n=block_n, block_k=block_k, num_stages=num_stages), gemm, device)
            for tile, gemm in zip(default, (layer.first, layer.second), strict=True)
        )
        found += [Tiles(first, second), Tiles(first, default.second), Tiles(default.first, second)]
    return list(dict.fromkeys(found))


def quantizes_inputs(gemm: Gemm, device: Device) -> bool:
    """Whether a GEMM runs in 8 bits. Even for a few tokens, that is faster than dequantising the weights."""
    format = gemm.format
    if not format.activations or format.group_size % 32:
        return False
    if format.is_integer and gemm.inputs > _MAX_INT8_INPUTS:
        return False
    return device.capability >= 89 if format.is_fp8 else device.capability >= 80 or device.capability == 0


def choose_tile(gemm: Gemm, block_m: int, device: Device) -> Tile:
    is_8_bit = quantizes_inputs(gemm, device)
    if not is_8_bit and (gemm.itemsize == 4 or 0 < device.capability < 80):
        tile = Tile(block_m, 64, 32, 4, 2)  # no tensor cores: each thread holds its operands in registers
    elif is_8_bit and block_m == 128 and gemm.format.is_fp8:
        tile = Tile(block_m, 128, 128, 8, 4)  # its registers leave room for no other program, so stages are free
    elif is_8_bit:  # a stage that a short sum never fills would only keep other programs off the SM
        tile = Tile(block_m, 128, 128, 4, 3 if gemm.inputs > 256 else 2, block_m < 64)
    elif not gemm.format.is_dense and block_m == 16:
        tile = Tile(block_m, 64, 128, 4, 4, True)
    elif not gemm.format.is_dense:
        tile = Tile(block_m, 128, 128 if block_m < 64 else 64, 4, 3, True)
    elif block_m < 64:
        tile = Tile(block_m, 64, 128, 4, 4)
    elif block_m == 128 and gemm.outputs > 128 and device.capability >= 90:
        tile = Tile(block_m, 256, 64, 8, 4)
    else:
        tile = Tile(block_m, 128, 64, 4, 3)
    return _fit(tile, gemm, device)


@functools.cache
def choose_dgrad_tile(gemm: Gemm, block_m: int, device: Device) -> Tile:
    """Here `block_n` counts the weight's inputs, and `block_k` its outputs."""
    format = gemm.format._replace(activations="")  # gradients are never quantised to 8 bits
    transposed = Gemm(format, gemm.inputs, gemm.outputs, gemm.itemsize)
    return choose_tile(transposed, block_m, device)._replace(swap_ab=False)


def choose_wgrad_tile(itemsize: int, device: Device) -> WgradTile:
    if itemsize == 4 or 0 < device.capability < 80:
        return WgradTile(64, 64, 16, 4, 2)
    if device.capability < 90 or device.shared_memory < 200 * 1024:
        return WgradTile(128, 128, 32, 4, 3)
    return WgradTile(128, 256, 64, 8, 4 if device.capability == 90 else 3, 4)


def shared_memory(tile: Tile, gemm: Gemm, device: Device) -> int:
    """An upper bound on the bytes that a GEMM takes: its pipeline's stages, and one tile of dequantised weights."""
    format = gemm.format
    is_8_bit = quantizes_inputs(gemm, device)
    input_size = 1 if is_8_bit else gemm.itemsize
    weight_size = gemm.itemsize if format.is_dense else 0.5 if format.is_packed else 1
    stage = tile.block_k * (tile.block_m * input_size + tile.block_n * weight_size)
    if format.is_dense:
        return int(tile.num_stages * stage)
    scales = 4 * (tile.block_m + tile.block_n * tile.block_k // math.gcd(format.group_size, tile.block_k))
    dequantised = 0 if is_8_bit else tile.block_n * tile.block_k * input_size
    return int(tile.num_stages * (stage + scales) + dequantised)


def _fit(tile: Tile, gemm: Gemm, device: Device) -> Tile:
    """Shrink a tile to the format's groups, to the registers and to shared memory."""
    accumulators = 1
    if quantizes_inputs(gemm, device):  # a K tile lies within one group of inputs and of weights
        tile = tile._replace(block_k=math.gcd(tile.block_k, INPUT_GROUP, gemm.format.group_size))
        accumulators = 2 if gemm.format.is_fp8 else 1  # each K tile is summed apart
    while tile.block_m * tile.block_n * accumulators > 128 * 256:
        tile = tile._replace(block_n=tile.block_n // 2)
    while shared_memory(tile, gemm, device) > device.shared_memory:
        if tile.num_stages > 3 or (tile.num_stages > 2 and tile.block_k == 32):
            tile = tile._replace(num_stages=tile.num_stages - 1)
        elif tile.block_n > 128 or tile.block_k == 32:
            tile = tile._replace(block_n=tile.block_n // 2)
        else:
            tile = tile._replace(block_k=tile.block_k // 2)
    # A sum of two K tiles is mostly waiting, which more programs on an SM hide better than more warps.
    most_for_four = 128 * 128 if accumulators > 1 and gemm.inputs <= 256 else 64 * 128
    return tile._replace(num_warps=8 if tile.block_m * tile.block_n * accumulators > most_for_four else 4)
