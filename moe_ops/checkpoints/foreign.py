"""Checkpoints of other runtimes. They are refused by name, before their files can be taken for damaged ones."""

import os
from collections.abc import Sequence
from typing import Any

_INSTEAD = "Use the model's original weights with quantize=, or an AWQ, GPTQ, FP8 or compressed-tensors release of it"
_RUNTIMES = {"GGUF": "llama.cpp", "MLX": "mlx-lm", "bitsandbytes": "transformers' own loader"}


def refusal(source: str | os.PathLike[str], kind: str) -> ValueError:
    return ValueError(
        f"{source} is in the {kind} format, which {_RUNTIMES[kind]} reads and moe_ops does not. {_INSTEAD}"
    )


def refuse_foreign_settings(source: str | os.PathLike[str], config: dict[str, Any], settings: dict[str, Any]) -> None:
    method = str(settings.get("quant_method", "")).lower()
    if method.startswith("bitsandbytes") or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        raise refusal(source, "bitsandbytes")
    if method == "gguf":
        raise refusal(source, "GGUF")
    mlx_settings = config.get("quantization")
    if method == "mlx" or (isinstance(mlx_settings, dict) and "bits" in mlx_settings):
        raise refusal(source, "MLX")


def refuse_foreign_files(source: str | os.PathLike[str], files: Sequence[str]) -> None:
    """For a checkpoint that lacks config.json or its safetensors."""
    if any(file.endswith(".safetensors") for file in files):
        return
    if any(file.lower().endswith(".gguf") for file in files):
        raise refusal(source, "GGUF")
    if any(file.endswith(".npz") for file in files):
        raise refusal(source, "MLX")
    for file in files:
        if file.startswith("pytorch_model") and file.endswith(".bin"):
            raise ValueError(
                f"{source} has pickled weights, {file}, and moe_ops reads only safetensors: "
                "load it with transformers once, and call save_pretrained"
            )
