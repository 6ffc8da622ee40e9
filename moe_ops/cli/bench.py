"""`moe-ops bench`: one layer on this device, beside plain PyTorch."""

from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from ..backends import cpu
from ..backends.reference import activate
from ..functional import explain
from ..tuning import device_name
from . import results, timing
from .workload import DTYPES, TOKENS, Implementation, Layer, Workload, parse_layer


def torch_grouped_mm(layer: Layer, w1: Tensor, w2: Tensor) -> Implementation:
    """What plain PyTorch offers: a sort and two grouped products, with Inductor fusing the rest where it can."""
    bounds = torch.arange(1, layer.experts + 1, device=w1.device, dtype=torch.int32)

    def experts(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, bounds, out_int32=True)
        h = activate(torch._grouped_mm(x[order // layer.top_k], w1.mT, offs=ends), layer.gate)
        y = torch._grouped_mm(h, w2.mT, offs=ends)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return (y[places].view(len(x), layer.top_k, -1) * weights[..., None]).sum(1).to(x.dtype)

    if not _has_grouped_kernel(w1):
        return experts
    torch._dynamo.config.recompile_limit = 256  # a graph for each token count
    return torch.compile(experts, dynamic=False)


def _has_grouped_kernel(w: Tensor) -> bool:
    """Elsewhere `torch._grouped_mm` is a loop that reads the offsets on the host, which no graph can capture."""
    is_nvidia = w.is_cuda and not torch.version.hip
    return is_nvidia and w.dtype == torch.bfloat16 and torch.cuda.get_device_capability(w.device)[0] in (9, 10)


@torch.no_grad()
def bench(
    layer: str, format: str, tokens: list[int] | None, backend: str, device: str, csv: Path | None, chart: Path | None
) -> None:
    for path in filter(None, (csv, chart)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if chart:
        import_module("matplotlib")  # fail before the measurements
        if chart.suffix not in (".png", ".svg"):
            raise ValueError(f"--chart must name a .png or .svg file, but is {chart}")
    shape = parse_layer(layer)
    ours = Workload(shape, format, device)
    dense = next(name for name, dtype in DTYPES.items() if dtype == ours.dtype)
    plain = ours if ours.format.is_dense else Workload(shape, dense, device)
    pairs = [(w1, w2) for w1, w2 in plain.copies if isinstance(w1, Tensor) and isinstance(w2, Tensor)]
    has_baseline = shape.hidden % 8 == shape.intermediate % 8 == 0
    calls, baseline = ours.implementations(backend=backend), [torch_grouped_mm(shape, *pair) for pair in pairs]

    print(
        f"{shape.name}, {format}: {shape.experts} experts, top {shape.top_k}, {shape.hidden} x {shape.intermediate}, "
        f"{shape.activation}, on {device_name(torch.device(device))}"
    )
    if device == "cpu":
        kernel = cpu.unavailable() or cpu.describe_machine()
        print(f"The CPU kernel: {kernel}. PyTorch reads memory at {timing.read_bandwidth() / 1e9:.0f} GB/s")
    print(f"PyTorch is torch._grouped_mm in {dense}" + ("" if has_baseline else ", which needs widths in eights"))
    print(f"{'tokens':>7}  {'back end':10}{'us':>12}{'TFLOP/s':>10}{'GB/s':>9}{'PyTorch us':>13}{'speed-up':>10}")
    rows = []
    for count in tokens or (TOKENS if device == "cuda" else TOKENS[:4]):
        batch = ours.batch(count)
        (w1, w2), error = ours.copies[0], timing.check(ours, calls, count)
        choice = explain(batch[0], w1, w2, *batch[1:], shape.activation, backend=backend)
        rows.append(row := timing.measure(ours, results.OURS, calls, count) | {"error": round(error, 4)})
        line = f"{count:7}  {choice.backend:10}{row['us']:12.1f}{row['tflops']:10.3f}{row['gbps']:9.1f}"
        if has_baseline:
            for call in baseline:
                call(*batch)
            other = timing.measure(
                plain, "torch_grouped_mm", baseline, count, in_graph=_has_grouped_kernel(pairs[0][0])
            )
            rows.append(other | {"format": format})
            line += f"{other['us']:13.1f}{other['us'] / row['us']:9.2f}x"
        print(line, flush=True)
        if csv:
            results.write_csv(rows, csv)
    if chart:
        results.draw_chart(rows, chart)
