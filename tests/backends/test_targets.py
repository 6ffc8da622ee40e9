"""The Triton kernels compile for each generation of GPU and fit its shared memory. The interpreter shows neither."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
from ahead_of_time import SHARED_MEMORY, compile_layer, compile_lora
from reference import BF16, FORMATS, FP16, FP32

from moe_ops.backends.triton import tiles
from moe_ops.contract import parse_format


@pytest.fixture(scope="module")
def compiler():
    """A process in which Triton is not interpreted."""
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        patch.delenv("TRITON_INTERPRET", raising=False)
        process.submit(int).result()
        patch.undo()
        yield process


@pytest.mark.parametrize(
    ("capability", "format", "dtype", "tokens", "trains"),
    [
        (75, "dense", FP16, 200, True),
        (75, "nvfp4", FP16, 3, False),
        (80, "fp8-b128x128-group", BF16, 200, True),
        (80, "int8-token", BF16, 50, False),
        (86, "dense", BF16, 200, True),
        (86, "mxfp4", BF16, 200, False),
        (89, "fp8-token", FP16, 200, False),
        (90, "dense", BF16, 2000, True),
        (90, "int4-g32+zp+perm", BF16, 10, True),
        (90, "int4-g128+zp", FP16, 200, True),
        (90, "fp8-b128x128-group", BF16, 200, False),
        (100, "dense", BF16, 2000, True),
        (120, "dense", BF16, 200, True),
    ],
    ids=str,
)
def test_a_layer_compiles_and_fits(compiler, capability, format, dtype, tokens, trains):
    kernels = compiler.submit(compile_layer, capability, format, dtype, tokens, trains).result()
    assert {"_sort", "_grouped_gemm", "_combine", *["_dgrad"] * trains} <= {name for name, *_ in kernels}
    assert_fit(kernels, capability)


def test_lora_fits_a_small_gpu_at_the_largest_rank_that_is_fused(compiler):
    capability = 86
    kernels = compiler.submit(compile_lora, capability, BF16, 64).result()
    assert {"shrink", "expand", "factor_grad", "activate_rows"} <= {name for name, *_ in kernels}
    assert_fit(kernels, capability)


def assert_fit(kernels, capability):
    for name, shared, ptx in kernels:
        assert shared <= 1024 * SHARED_MEMORY[capability], name
        if re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx):  # an operand is in registers, which a loop reuses
            assert set(re.findall(r"wgmma\.wait_group\S* (\d+)", ptx)) == {"0"}, name


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_tile_that_can_be_chosen_fits_by_its_estimate(capability):
    device = tiles.Device("any", capability, 1024 * SHARED_MEMORY[capability])
    for format in FORMATS:
        for dtype in (BF16, FP32):
            projection = tiles.Gemm(parse_format(format.split("+")[0]), 4096, 4096, dtype.itemsize)
            for height in tiles.BLOCK_MS:
                for tile, _ in tiles.list_tiles(tiles.Layer(projection, projection, height), device):
                    assert min(tile[:3]) >= 16 and tiles.shared_memory(tile, projection, device) <= device.shared_memory
