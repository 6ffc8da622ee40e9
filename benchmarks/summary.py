"""Tables and a chart from the CSV files of `benchmarks.run`. A cell in several files counts as its median."""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from moe_ops.cli.results import OURS, Row, Times, best_of_others, draw_chart, read_csv, tabulate
from moe_ops.cli.workload import parse_types

Table = dict[tuple[str, str, str], dict[int, Any]]  # (layer, format, implementation), tokens
LOSS = 0.97  # nearer to 1, runs differ by as much
MAIN_FORMATS = {"dense": "bf16", "fp8": "fp8", "int8": "fp8", "int4": "int4", "mxfp4": "int4", "nvfp4": "int4"}


def print_table(title: str, table: Table, spec: str = "") -> None:
    """As Markdown."""
    table = {key: cells for key, cells in table.items() if cells}
    counts = sorted({tokens for cells in table.values() for tokens in cells})
    lines = [["Layer", "Format", "Kernel", *map(str, counts)]]
    lines += [[*key, *(format(cells[n], spec) if n in cells else "" for n in counts)] for key, cells in table.items()]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if index < 3 else ":") for index, width in enumerate(widths)])
    if table:
        print(f"\n{title}\n")
        for line in lines:
            cells = [f"{cell:{'<' if i < 3 else '>'}{widths[i]}}" for i, cell in enumerate(line)]
            print("|", " | ".join(cells), "|")


def ratios(above: dict[int, float], below: dict[int, float]) -> dict[int, float]:
    return {tokens: above[tokens] / below[tokens] for tokens in above.keys() & below.keys()}


def ours(times: Times, routing: str) -> Table:
    return {
        (layer, format, name): cells
        for (layer, format, its_routing), by_name in times.items()
        for name, cells in by_name.items()
        if its_routing == routing and name.startswith(OURS)
    }


def best_peers(times: Times) -> Table:
    """Each cell's least time among the peers, and whose it is."""
    table: Table = {}
    for (layer, format, routing), by_name in times.items():
        if routing == "skewed":
            peers = {name: cells for name, cells in by_name.items() if not name.startswith(OURS)}
            table[layer, format, "best peer"] = {
                tokens: f"{us:.1f} {next(name for name, cells in peers.items() if cells.get(tokens) == us)}"
                for tokens, us in best_of_others(peers).items()
            }
    return table


def report(rows: list[Row]) -> None:
    times = tabulate(rows)
    usual, worst = ours(times, "skewed"), ours(times, "same")
    print_table("Microseconds", usual, ".1f")
    print_table("The best peer's microseconds", best_peers(times))

    leads = {key: ratios(best_of_others(times[key[0], key[1], "skewed"]), cells) for key, cells in usual.items()}
    print_table("The best peer's time over ours", leads, ".2f")
    by_name = defaultdict(list)
    for (layer, format, name), cells in leads.items():
        by_name[name] += [(ratio, tokens, f"{layer} {format}") for tokens, ratio in cells.items()]
    for name, cells in by_name.items():
        if cells:
            least, tokens, case = min(cells)
            large = [cell[0] for cell in cells if cell[1] >= 256]
            print(
                f"\n{name}: geometric mean {geometric_mean(cell[0] for cell in cells):.3f} over {len(cells)} cells"
                + (f", {geometric_mean(large):.3f} from 256 tokens" if large else "")
                + f"; lowest {least:.2f} ({case}, {tokens} tokens)"
            )
        for ratio, tokens, case in sorted(cell for cell in cells if cell[0] < LOSS):
            print(f"Below {LOSS}: {case}, {tokens} tokens: {ratio:.2f}")

    mains = {key: (key[0], MAIN_FORMATS[parse_types(key[1])[0].kind], key[2]) for key in usual}
    others = {key: ratios(usual[key], usual.get(main, {})) for key, main in mains.items() if main != key}
    print_table("Time over that of the main format of the same width", others, ".2f")
    print_table("Microseconds with all tokens on the same experts", worst, ".1f")
    print_table("That time over the usual", {key: ratios(worst[key], usual.get(key, {})) for key in worst}, ".2f")
    for key, cells in usual.items():
        for fewer, more in itertools.pairwise(sorted(cells)):
            if (fall := 1 - cells[more] / cells[fewer]) > 0.05:
                print(f"{' '.join(key)}: time falls by {fall:.0%} from {fewer} to {more} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, help="a .png or .svg file to write")
    options = parser.parse_args()
    rows = [row for path in options.csv for row in read_csv(path)]
    report(rows)
    if options.chart:
        draw_chart(rows, options.chart)


if __name__ == "__main__":
    main()
