"""Measured rows as a CSV file and as a chart."""

import csv
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Times = dict[tuple[str, str, str], dict[str, dict[int, float]]]  # (layer, format, routing), implementation, tokens

OURS = "moe_ops"  # with a forced back end, moe_ops:NAME
COLUMNS = ["layer", "format", "routing", "tokens", "implementation", "us", "tflops", "gbps", "error", "gpu"]


def write_csv(rows: list[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def tabulate(rows: list[Row]) -> Times:
    """Microseconds, as the median where a cell was measured more than once."""
    runs = defaultdict(list)
    for row in rows:
        case = row["layer"], row["format"], row.get("routing", "skewed")
        runs[case, row["implementation"], int(row["tokens"])].append(float(row["us"]))
    times: Times = defaultdict(lambda: defaultdict(dict))
    for (case, name, tokens), us in runs.items():
        times[case][name][tokens] = statistics.median(us)
    return {case: dict(by_name) for case, by_name in times.items()}


def best_of_others(by_name: dict[str, dict[int, float]]) -> dict[int, float]:
    others = [times for name, times in by_name.items() if not name.startswith(OURS)]
    counts = sorted({tokens for times in others for tokens in times})
    return {tokens: min(times[tokens] for times in others if tokens in times) for tokens in counts}


def draw_chart(rows: list[Row], path: Path) -> None:
    """A panel for each layer and format, with speeds relative to the fastest implementation that is not ours."""
    from matplotlib.figure import Figure

    cases = {case: by_name for case, by_name in tabulate(rows).items() if best_of_others(by_name)}
    if not cases:
        raise ValueError("a chart shows ratios, but no other implementation was measured")
    names = sorted({name for by_name in cases.values() for name in by_name}, key=lambda name: (name != OURS, name))
    height = math.ceil(len(cases) / 5)
    width = math.ceil(len(cases) / height)
    figure = Figure((max(6, 2.6 * width), 2.4 * height + 1.2), layout="constrained")
    panels, lines = figure.subplots(height, width, sharey=True, squeeze=False).flatten(), {}
    for panel, ((layer, format, routing), by_name) in zip(panels, cases.items(), strict=False):
        best = best_of_others(by_name)
        for name, times in by_name.items():
            counts = sorted(times.keys() & best.keys())
            style = {"color": f"C{names.index(name)}", "linewidth": 2.6 if name == OURS else 1.1, "marker": "."}
            (lines[name],) = panel.semilogx(counts, [best[tokens] / times[tokens] for tokens in counts], **style)
        ticks = list(best)[:: math.ceil(len(best) / 7)]
        panel.set_xticks(ticks, [f"{tick // 1024}k" if tick % 1024 == 0 else str(tick) for tick in ticks])
        panel.set_title(f"{layer}, {format}" + ("" if routing == "skewed" else ", same experts"), fontsize=10)
        panel.minorticks_off()
        panel.grid(axis="y", alpha=0.3)
    for panel in panels[len(cases) :]:
        panel.remove()
    panels[0].set_ylim(bottom=0)
    figure.supxlabel(f"Tokens ({rows[0]['gpu']})", fontsize=10)
    figure.supylabel("Speed over the best other", fontsize=10)
    figure.legend([lines[name] for name in names], names, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)
