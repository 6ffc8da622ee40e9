"""Launches the steps that `backends/low_rank.py` defines. Tiles do not depend on the batch, so no row's bits do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...contract import ExpertsCall
from ..alignment import dense, is_dense
from ..low_rank import Rows, Shrink, Update
from . import lora_kernels as kernels
from .launch import cdiv, describe_device, launch, power_of_two
from .lora_kernels import Factor, Grouping


class Tile(NamedTuple):
    block_m: int  # rows
    block_n: int  # columns at a time
    num_warps: int
    num_stages: int


SHRINK_TILE = Tile(64, 64, 4, 3)
EXPAND_TILE = Tile(32, 128, 4, 1)
FACTOR_GRAD_TILE = Tile(64, 128, 4, 5)
ACTIVATE_TILE = Tile(16, 64, 2, 3)  # with 64 rows Triton would take wgmma, with the hazard that `gemm.py` describes
ACTIVATE_BACK_TILE = Tile(16, 32, 1, 3)
_SMALL_TILE = Tile(32, 32, 4, 2)  # without tensor cores
_MAX_RANK_BLOCK = 64


def shrink(x: Tensor, by: Shrink, rows: Rows, gathers: bool) -> Tensor:
    factor, layout = _describe(by.factor)
    low = x.new_empty(rows.order.shape[0], layout.rank)
    tile = _fit(SHRINK_TILE, x, layout)
    programs = _count_m_tiles(rows, tile) * cdiv(layout.rank, layout.block)
    order = rows.order if gathers else None
    _launch(kernels.shrink, programs, rows, tile, dense(x), order, factor, float(by.scale), low, layout)
    return low


def expand(y: Tensor, update: Update | None, rows: Rows, bias: Tensor | None, weights: Tensor | None) -> None:
    low, factor, layout = _describe_update(update)
    tile = _fit(EXPAND_TILE, y, layout)
    programs = _count_m_tiles(rows, tile) * cdiv(y.shape[1], tile.block_n)
    tensors = y, low, factor, dense(bias), None if bias is None else dense(weights), rows.order
    _launch(kernels.expand, programs, rows, tile, *tensors, layout, y.shape[1])


def factor_grad(low: Tensor, x: Tensor, rows: Rows, gathers: bool, out: Tensor) -> None:
    layout = _layout(out)
    tile = _fit(FACTOR_GRAD_TILE, x, layout)
    programs = out.shape[0] * cdiv(layout.rank, layout.block) * cdiv(layout.columns, tile.block_n)
    _launch(kernels.factor_grad, programs, rows, tile, dense(x), rows.order if gathers else None, low, out, layout)


def activate(
    base: Tensor, update: Update | None, by: Shrink | None, rows: Rows, call: ExpertsCall
) -> tuple[Tensor, Tensor | None]:
    h = base.new_empty(base.shape[0], call.intermediate_size)
    low = _run_activation(ACTIVATE_TILE, base, update, None, None, h, None, None, by, rows, call)
    return h, low


def activate_back(
    grad_h: Tensor,
    grad_update: Update | None,
    base: Tensor,
    update: Update | None,
    by: Shrink | None,
    rows: Rows,
    call: ExpertsCall,
    wants_h: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    h = torch.empty_like(grad_h) if wants_h else None
    grad_base = torch.empty_like(base)
    grad_weights = base.new_zeros(call.topk_ids.shape, dtype=torch.float32)
    tensors = dense(base), update, grad_h, grad_update, h, grad_base, grad_weights
    low = _run_activation(ACTIVATE_BACK_TILE, *tensors, by, rows, call)
    return grad_base, low, h, grad_weights


def _run_activation(
    tile: Tile,
    base: Tensor,
    update: Update | None,
    grad_h: Tensor | None,
    grad_update: Update | None,
    h: Any,
    grad_base: Tensor | None,
    grad_weights: Tensor | None,
    by: Shrink | None,
    rows: Rows,
    call: ExpertsCall,
) -> Tensor | None:
    """Returns the `shrink` of h, or in the backward of `grad_base`. The kernel does that too, for a rank that fits."""
    low, factor, layout = _describe_update(update)
    grad_low, grad_factor, grad_layout = _describe_update(grad_update)
    next_low = next_factor = next_layout = None
    if by is not None and by.factor.shape[1] <= _MAX_RANK_BLOCK:
        next_factor, next_layout = _describe(by.factor)
        next_low = base.new_empty(base.shape[0], next_layout.rank)
    tile = _fit(tile, base, layout, grad_layout)
    _launch(
        kernels.activate_rows,
        _count_m_tiles(rows, tile),
        *(rows, tile, base, low, factor, dense(call.w1.bias), dense(call.topk_weights), rows.order, h),
        *(grad_h, grad_low, grad_factor, grad_base, grad_weights),
        *(next_factor, 1.0 if by is None else float(by.scale), next_low),
        *(layout, grad_layout, next_layout, call.activation.formula, call.weight_on_input, call.intermediate_size),
    )
    if by is not None and next_low is None:
        return shrink(h if grad_base is None else grad_base, by, rows, gathers=False)
    return next_low


def _layout(factor: Tensor) -> Factor:
    _, rank, columns = factor.shape
    block = min(max(power_of_two(rank), 16), _MAX_RANK_BLOCK)
    return Factor(rank, columns, block, *factor.stride())


def _describe(factor: Tensor) -> tuple[Tensor, Factor]:
    """The kernels read a contiguous `a`, or the transpose of a contiguous `b`."""
    layout = _layout(factor)
    is_transposed = layout.rank_stride < layout.column_stride
    stored = factor.mT if is_transposed else factor
    if is_dense(stored):
        return factor, layout
    factor = dense(stored).mT if is_transposed else dense(stored)
    return factor, _layout(factor)


def _describe_update(update: Update | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if update is None else (dense(update.low), *_describe(update.factor))


def _fit(tile: Tile, x: Tensor, *factors: Factor | None) -> Tile:
    """Large ranks and small GPUs take fewer stages, since each holds a tile of every factor too."""
    device = describe_device(x.device)
    if x.element_size() == 4 or 0 < device.capability < 80:
        tile = _SMALL_TILE
    rank = max([0, *(factor.rank for factor in factors if factor is not None)])
    if rank > _MAX_RANK_BLOCK:
        return tile._replace(num_stages=1)
    if rank > 32 or device.shared_memory < 128 * 1024:
        return tile._replace(num_stages=min(tile.num_stages, 2))
    return tile


def _count_m_tiles(rows: Rows, tile: Tile) -> int:
    """As `sorting.first_tile` numbers them."""
    return rows.order.shape[0] // tile.block_m + min(rows.offsets.shape[0] - 1, rows.order.shape[0])


def _launch(kernel: Any, programs: int, rows: Rows, tile: Tile, *arguments: Any) -> None:
    num_experts = rows.offsets.shape[0] - 1
    grouping = Grouping(num_experts, power_of_two(num_experts), rows.top_k, tile.block_m, tile.block_n, tile.num_stages)
    launch(kernel, programs, rows.offsets, *arguments, grouping, num_warps=tile.num_warps, num_stages=tile.num_stages)
