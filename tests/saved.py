"""The checkpoints under tests/checkpoints, and edited copies of them."""

import json
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent / "checkpoints"
NAMES = sorted(path.name for path in FOLDER.iterdir() if (path / "config.json").exists())
PREFIX = "model.layers.0.mlp.experts"


class Saved:
    """A checkpoint in memory. `settings` is its quantization_config, and `files` holds other JSON files."""

    def __init__(self, name):
        self.tensors = {key: t.clone() for key, t in load_file(FOLDER / name / "model.safetensors").items()}
        self.config = json.loads((FOLDER / name / "config.json").read_text())
        self.settings, self.files = self.config["quantization_config"], {}

    def rename(self, old, new):
        self.tensors = {key.replace(old, new): tensor for key, tensor in self.tensors.items()}

    def change(self, suffix, function):
        """Apply a function to the experts' tensors that end in `suffix`. A result of None removes one."""
        keys = [key for key in self.tensors if key.startswith(PREFIX) and key.endswith(suffix)]
        assert keys
        changed = self.tensors | {key: function(self.tensors[key]) for key in keys}
        self.tensors = {key: tensor for key, tensor in changed.items() if tensor is not None}

    def write(self, parent, shard_of=None):
        """Write a new folder. `shard_of` gives the number of each key's file."""
        folder = Path(tempfile.mkdtemp(dir=parent))
        file_of = {
            key: f"model-{shard_of(key)}.safetensors" if shard_of else "model.safetensors" for key in self.tensors
        }
        for file in set(file_of.values()):
            save_file({k: t.contiguous().clone() for k, t in self.tensors.items() if file_of[k] == file}, folder / file)
        index = {"model.safetensors.index.json": {"weight_map": file_of}} if shard_of else {}
        for file, content in {"config.json": self.config, **index, **self.files}.items():
            (folder / file).write_text(json.dumps(content, indent=2))
        return folder


def expected(name, device="cpu"):
    return load_file(FOLDER / name / "expected.safetensors", device)


def relative_error(got, wanted):
    return ((got.float() - wanted).norm() / wanted.norm()).item()


def decoding_error(name):
    """Some packers' dequantisers, which gave the expected values, round to 16 bits."""
    return 4e-3 if name.startswith("ct-") else 6e-4 if name.startswith(("awq", "gptq")) else 1e-5


def error_bound(name, device, dtype_error=0.0):
    """On a GPU, these formats may also round activations to 8 bits."""
    may_round = device == "cuda" and ("fp8" in name or "w8a8" in name)
    return decoding_error(name) + dtype_error + (0.1 if may_round else 2e-4 if device == "cuda" else 0)
