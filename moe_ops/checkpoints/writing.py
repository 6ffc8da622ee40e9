"""A new model folder, written a shard at a time. It replaces no file, and does not load until it is whole."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

_UNFINISHED = "moe-ops-unfinished-"
_CONFIG = "config.json"
# The files that make a model. A loader would mix them with ours, so they are neither copied nor written beside.
_MODEL_FILES = [_CONFIG, "*.safetensors", "*.index.json", "pytorch_model*.bin", "*quant*_config.json", "adapter_*"]
# Tokenizers, chat templates, processors, generation settings, a model's own code, and its licence.
_SIDE_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*"]
_TEMPLATES = "additional_chat_templates"


class FolderWriter:
    """`path` is where files go until `finish` moves them to `folder`."""

    def __init__(self, folder: Path, path: Path) -> None:
        self.folder = folder
        self.path = path
        self._shards: list[list[str]] = []
        self.nbytes = 0

    def write_shard(self, tensors: Mapping[str, Tensor]) -> None:
        path = self.path / str(len(self._shards))
        try:
            save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {self.folder}: {error}") from None
        self._shards.append(list(tensors))
        self.nbytes += sum(tensor.nbytes for tensor in tensors.values())

    def copy_side_files(self, source: str, subfolder: str | None = None, **hub_options: Any) -> None:
        """`source` is a folder or a Hub id."""
        root = Path(source).expanduser()
        if not root.is_dir():
            wanted = [PurePosixPath(subfolder or "", pattern).as_posix() for pattern in _SIDE_FILES]
            snapshot = snapshot_download(source, allow_patterns=wanted, ignore_patterns=_MODEL_FILES, **hub_options)
            root = Path(snapshot, subfolder or "")
        for file in root.iterdir():
            if file.is_file() and _matches(file, _SIDE_FILES) and not _matches(file, _MODEL_FILES):
                shutil.copyfile(file, self.path / file.name)
        if (root / _TEMPLATES).is_dir():
            shutil.copytree(root / _TEMPLATES, self.path / _TEMPLATES, copy_function=shutil.copyfile)

    def finish(self, config: Mapping[str, Any]) -> None:
        """Every loader starts from config.json, so that comes last."""
        file_of: dict[str, str] = {}
        for index, keys in enumerate(self._shards):
            name = f"model-{index + 1:05d}-of-{len(self._shards):05d}.safetensors"
            (self.path / str(index)).rename(self.path / name)
            file_of |= dict.fromkeys(keys, name)
        index_file = self.path / "model.safetensors.index.json"
        index_file.write_text(json.dumps({"metadata": {"total_size": self.nbytes}, "weight_map": file_of}, indent=2))
        for name in set(file_of.values()):
            shutil.copymode(index_file, self.path / name)  # safetensors leaves its files to their owner alone
        _check_has_no_model(self.folder)
        for file in list(self.path.iterdir()):
            if not os.path.lexists(self.folder / file.name):  # such as a tokenizer that the user has saved there
                file.rename(self.folder / file.name)
        (self.path / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        (self.path / _CONFIG).rename(self.folder / _CONFIG)


@contextlib.contextmanager
def new_folder(folder: str | os.PathLike[str]) -> Iterator[FolderWriter]:
    """Unfinished files lie inside the folder, which may be the only place on its disk that we can write to."""
    folder = Path(folder).expanduser()
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    _check_has_no_model(folder)
    for killed_run in folder.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(killed_run)
    try:
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=folder) as path:
            yield FolderWriter(folder, Path(path))
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def by_block(names: Iterable[str]) -> list[list[str]]:
    """Tensors or modules, grouped by the numbered block that they are in. A block makes a shard."""
    blocks = defaultdict(list)
    for name in names:
        match = re.match(r"(.*?)\.(\d+)\.", name)
        blocks[(match[1], int(match[2])) if match else ("", 0)].append(name)
    return [blocks[block] for block in sorted(blocks)]


def host_copy(tensor: Tensor) -> Tensor:
    """safetensors refuses views that share memory."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _check_has_no_model(folder: Path) -> None:
    for file in sorted(folder.iterdir()):
        if _matches(file, _MODEL_FILES):
            raise FileExistsError(
                f"{folder} has a model's {file.name}, and nothing is overwritten: name another folder"
            )


def _matches(file: Path, patterns: list[str]) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in patterns)
