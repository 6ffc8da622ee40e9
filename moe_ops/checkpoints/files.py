"""A checkpoint's configs and tensors. Each file is fetched and mapped when it is first needed."""

import bisect
import functools
import json
import os
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from . import source as sources
from .config import check_limits, experts_config
from .foreign import refuse_foreign_files, refuse_foreign_settings
from .layouts import Linears, index_linears
from .settings import first, merge_settings

HUB_OPTIONS = (*sources.HUB_OPTIONS, "variant")
MAX_JSON_BYTES = 256 << 20  # the index of a model with a trillion parameters takes about 15 MB
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], variant: str | None = None, **hub_options: Any) -> None:
        self.source = source
        self._variant = variant
        self._files = sources.open_source(source, hub_options)
        self._open_files: dict[str, Any] = {}
        config = self.read_json("config.json")
        if config is None:
            raise self._missing("config.json")
        check_limits(config)
        self.config = config
        self.text_config = experts_config(config)
        self.settings, self.settings_file = self._read_settings()
        self.method = str(self.settings.get("quant_method", "")).lower()
        refuse_foreign_settings(source, self.text_config, self.settings)

    @functools.cached_property
    def keys(self) -> list[str]:
        return sorted(self._file_of)

    @functools.cached_property
    def linears(self) -> dict[str, Linears]:
        """By prefix, the keys that are named like experts' linears."""
        return index_linears(self.keys)

    def keys_under(self, prefix: str) -> list[str]:
        start = bisect.bisect_left(self.keys, f"{prefix}.")
        return self.keys[start : bisect.bisect_left(self.keys, f"{prefix}/")]  # the character after the dot

    def tensor(self, key: str) -> Tensor:
        """A view of the mapped file, so only what is then used of it gets read."""
        return self._call("get_tensor", key)

    def slice(self, key: str) -> Any:
        return self._call("get_slice", key)

    def release(self) -> None:
        """Let go of the mapped files, so that the pages that have been read leave the process."""
        self._open_files = {}

    def find(self, name: str) -> Path | None:
        return self._files.find(name)

    def list_files(self) -> list[str]:
        return self._files.list_files()

    def origin(self) -> dict[str, Any]:
        return self._files.origin()

    def weight_files(self) -> list[Path]:
        """Every file of weights. This fetches them all."""
        return [self._require(name) for name in sorted(set(self._file_of.values()))]

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        if path is None:
            return None
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file")
        try:
            content = json.loads(path.read_bytes())  # given bytes, json allows for a byte-order mark
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} is damaged: it must hold a JSON object")
        return content

    def _require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise self._files.missing(name)
        return path

    def _missing(self, name: str) -> OSError:
        """The error for a file that every checkpoint has, unless this is a checkpoint of another kind."""
        refuse_foreign_files(self.source, self.list_files())
        return self._files.missing(name)

    def _open(self, name: str) -> Any:
        file = self._open_files.get(name)
        if file is None:
            path = self._require(name)
            try:
                file = self._open_files[name] = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is cut short or damaged: {error}") from None
        return file

    def _call(self, method: str, key: str) -> Any:
        try:
            return getattr(self._open(self._file_of[key]), method)(key)
        except SafetensorError as error:
            raise ValueError(f"cannot read {key} from {self._file_of[key]} in {self.source}: {error}") from None

    @functools.cached_property
    def _file_of(self) -> dict[str, str]:
        variant = f".{self._variant}" if self._variant else ""
        single = _inside_folder(f"model{variant}.safetensors", "variant")
        index = f"model.safetensors.index{variant}.json"
        named = self.config.get("transformers_weights")
        if named is not None and self.find(_inside_folder(named, "transformers_weights")):
            return self._read_index(named) if named.endswith(".json") else self._read_single(named)
        if self.find(single) and not self._has_later_shards(single, index):
            return self._read_single(single)
        if self.find(index) is None:
            raise self._missing(single)
        return self._read_index(index)

    def _has_later_shards(self, single: str, index: str) -> bool:
        """`save_pretrained` deletes a folder's old shards, but neither its old index nor its old single file."""
        if not isinstance(self._files, sources.Folder) or self.find(index) is None:
            return False
        is_later = self._require(index).stat().st_mtime >= self._require(single).stat().st_mtime
        return is_later and all(map(self.find, set(self._read_index(index).values())))

    def _read_single(self, name: str) -> dict[str, str]:
        return dict.fromkeys(self._open(name).keys(), name)

    def _read_index(self, name: str) -> dict[str, str]:
        files = _section(self.read_json(name) or {}, "weight_map", name)
        if not files or not all(isinstance(file, str) for file in files.values()):
            raise ValueError(f"{name} is damaged: weight_map must give the file of each tensor")
        for file in set(files.values()):
            _inside_folder(file, name)
        return files

    def _read_settings(self) -> tuple[dict[str, Any], str]:
        """The quantisation settings, and the files they came from. Where files disagree, config.json counts."""
        key = "quantization_config" if self.text_config.get("quantization_config") else "compression_config"
        found = {"config.json": _section(self.text_config, key, "config.json")}
        if found["config.json"].get("quant_method") != "moe_ops":  # we write no side files: any are another model's
            for name in _SETTINGS_FILES:
                content = self.read_json(name) or {}
                found[name] = _section(content, "quantization", name) or content
        return merge_settings(found), " and ".join(name for name, content in found.items() if content) or "config.json"


def _inside_folder(name: Any, given_by: str) -> str:
    path = PureWindowsPath(str(name))  # which takes both kinds of slash
    if not isinstance(name, str) or path.anchor or ".." in path.parts:
        raise ValueError(f"{given_by} gives the file {name!r}, which is outside the checkpoint's folder")
    return name


def _section(content: dict[str, Any], key: str, file: str) -> dict[str, Any]:
    section = first(content, key, default={})
    if not isinstance(section, dict):
        raise ValueError(f"{file} is damaged: {key} must be a JSON object, but is {section!r}")
    return section
