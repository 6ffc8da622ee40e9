"""The expert cache's two steps in plain Python, which defines its policy. `backends/waves.py` gives their contract.

A miss takes the line of the least recently used expert, but spares those that a later wave of the call needs for as
long as it can. It never takes one of its own wave, or of the wave before, which may still be computing.
"""

import torch
from torch import Tensor


def look_up(ids: Tensor, table: Tensor, counters: Tensor, wave_size: int, overlaps: bool) -> tuple[Tensor, Tensor]:
    lines, times = table.tolist()
    now, hits, total_misses = counters.tolist()
    experts = len(lines)
    needed = {expert for expert in ids.unique().tolist() if 0 <= expert < experts}
    maps, misses = [], []
    for first in range(0, experts, wave_size):
        end = first + wave_size
        now += 1
        own = sorted(expert for expert in needed if first <= expert < end)
        busy = {expert for expert in needed if first - overlaps * wave_size <= expert < end}
        missing = [expert for expert in own if times[expert] == 0]
        for expert in missing:
            if lines[expert] < 0:
                holders = [other for other in range(experts) if lines[other] >= 0 and other not in busy]
                ranked = [
                    (other in needed and other >= end and times[other] > 0, times[other], other) for other in holders
                ]
                victim = min(ranked)[-1]
                lines[expert] = lines[victim]
                lines[victim] = -1
                times[victim] = 0
        for expert in own:
            times[expert] = now
        hits += len(own) - len(missing)
        total_misses += len(missing)
        maps.append([lines[expert] if expert in own else -1 for expert in range(experts)])
        misses.append([len(missing), *missing, *[-1] * (experts - len(missing))])
    table.copy_(table.new_tensor([lines, times]))
    counters.copy_(counters.new_tensor([now, hits, total_misses]))
    return table.new_tensor(maps, dtype=torch.int32), table.new_tensor(misses, dtype=torch.int32)


def copy_misses(sources: list[Tensor], cache: list[Tensor], map: Tensor, misses: Tensor) -> None:
    count, *experts = misses.tolist()
    for expert in experts[:count]:
        for source, lines in zip(sources, cache, strict=True):
            lines[int(map[expert])] = source[expert]
