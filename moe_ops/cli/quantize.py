"""`moe-ops quantize`: a checkpoint's experts, rounded and written in compressed-tensors. No model is ever built."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import quant
from ..checkpoints import Checkpoint, Layer, find_layers
from ..checkpoints.writing import by_block, new_folder
from ..hf.compressor import Compressor
from ..quant.rounding import has_free_global_scale, named_format


def quantize(
    source: str, folder: Path, format: str, zero_point: bool, search: bool, revision: str | None, device: str
) -> None:
    options: dict[str, Any] = {"format": format, "zero_point": zero_point, "search": search}
    options["per_tensor"] = _needs_one_scale(format)
    quant.quantize(torch.empty(1, 1, 1, device="meta"), **options)  # refuses a wrong format before any download
    checkpoint = Checkpoint(source, revision=revision)
    if checkpoint.settings:
        raise ValueError(
            f"{source} is quantised already. To convert it without rounding again, use "
            "moe_ops.hf.export(moe_ops.hf.from_pretrained(source), folder)"
        )

    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that unfinished files are removed
    try:
        with new_folder(folder) as writer, warnings.catch_warnings(record=True) as notes:
            layers = {prefix: Layer(checkpoint, prefix) for prefix in find_layers(checkpoint)}
            if not layers:
                raise ValueError(f"{source} has no experts, under any names that moe_ops knows")
            expert_keys = {key for layer in layers.values() for key in layer.keys}
            blocks = by_block([*(key for key in checkpoint.keys if key not in expert_keys), *layers])
            compressor = Compressor(checkpoint.config)
            writer.copy_side_files(**checkpoint.origin())
            with tqdm(
                total=sum(layer.num_experts for layer in layers.values()), desc="Quantising", unit="expert"
            ) as bar:
                for block in blocks:
                    shard: dict[str, Tensor] = {}
                    for layer in (layers[name] for name in block if name in layers):
                        for expert in range(layer.num_experts):
                            shard |= _quantize_expert(compressor, layer, expert, options, device)
                            bar.update()
                    shard |= compressor.plain({key: checkpoint.tensor(key) for key in block if key not in layers})
                    writer.write_shard(shard)
                    checkpoint.release()
            writer.finish(compressor.final_config())
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    print(f"Wrote {tqdm.format_sizeof(writer.nbytes, 'B')} to {folder}", *(note.message for note in notes), sep="\n")


def _needs_one_scale(name: str) -> bool:
    """Whether checkpoints of this format hold a scale for each linear, where `quantize` may give one to each row."""
    format = named_format(name)
    if format.activations == "static":
        raise ValueError(f"{name} needs calibration data for its activation scales: use fp8 or fp8-token")
    return has_free_global_scale(format) or (format.activations == "tensor" and not format.group_size)


def _quantize_expert(
    compressor: Compressor, layer: Layer, expert: int, options: dict[str, Any], device: str
) -> dict[str, Tensor]:
    dense: Any = layer.read([expert], device=device)
    try:
        weights = [quant.quantize(weight, **options) for weight in (dense.w1, dense.w2)]
    except ValueError as error:
        raise ValueError(f"cannot quantise expert {expert} of {layer.prefix}: {error}") from None
    biases = (dense.w1_bias, dense.w2_bias)
    return compressor.experts(
        f"{layer.prefix.removesuffix('.experts')}.experts",
        weights,
        biases,
        first_expert=expert,
        stored_names=layer.names,
    )
