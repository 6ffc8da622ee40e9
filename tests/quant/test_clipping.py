"""The search for each group's clipping range."""

import pytest
import torch

from moe_ops import quantize
from moe_ops.quant.layout import E2M1


def normal(device="cpu"):
    return torch.randn(2, 96, 512, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    ("format", "share"), [("int4", 0.92), ("int4-g32", 0.95), ("int4-sym", 0.72), ("nvfp4", 0.8), ("mxfp4", 0.96)]
)
def test_the_search_lowers_the_error_and_harms_no_group(format, share, device):
    w = normal(device)
    searched, plain = (quantize(w, format, search=search) for search in (True, False))
    size = w.shape[2] // searched.scale.shape[1]
    errors = [(q.dequantize() - w).unflatten(2, (-1, size)).square().sum(3) for q in (searched, plain)]
    assert errors[0].sum() < share * errors[1].sum()
    if format != "int4-sym":  # there the two differ in the sign of the scale, and so in the side that has 8 codes
        assert (errors[0] <= errors[1] * 1.0001).all()


def test_without_the_search_no_weight_is_off_by_more_than_half_a_step():
    q = quantize(normal(), "int4-sym", search=False)
    assert q.zp is None and (q.scale > 0).all()
    assert ((q.dequantize() - normal()).abs() <= 0.5001 * q.scale.float().mT.repeat_interleave(128, 2)).all()


@pytest.mark.parametrize(("format", "codes"), [("int4", range(-3, 13)), ("int4-sym", range(-7, 8)), ("mxfp4", E2M1)])
def test_weights_that_the_format_holds_stay_exact(format, codes):
    w = torch.tensor(list(codes) * 32).float().view(1, 1, -1)[..., :128] / 8
    assert quantize(w, format).dequantize().equal(w)


def test_nvfp4_has_one_global_scale_for_an_expert_but_for_faint_rows():
    w = normal()
    w[0, 0], w[0, 1] = 0, w[0, 1] * 1e-6
    scale = quantize(w, "nvfp4").global_scale
    assert [len(row.unique()) for row in scale] == [2, 1] and scale[0, 1] < scale[0, 0]
    assert len(quantize(w, "nvfp4", per_tensor=True).global_scale[0].unique()) == 1
