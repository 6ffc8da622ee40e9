"""A checkpoint's files, in a folder or on the Hugging Face Hub. Each is fetched and mapped when first needed."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], **hub_options: Any) -> None:
        self.source, self._hub_options = source, hub_options
        self._open_files: dict[str, Any] = {}
        config = self.read_json("config.json")
        if config is None:
            raise FileNotFoundError(f"{source} has no config.json")
        self.config = config
        self.text_config = {**config, **_section(config, "text_config", "config.json")}
        self.settings, self.settings_file = self._read_settings()
        self.method = str(first(self.settings, "quant_method", "method", default="")).lower()
        self._file_of = self._read_index()
        self.modules: dict[str, dict[str, str]] = defaultdict(dict)  # module name -> last part of a key -> key
        for key in self._file_of:
            module, _, suffix = key.rpartition(".")
            self.modules[module][suffix] = key
        self.modules = dict(self.modules)

    @property
    def keys(self) -> list[str]:
        return list(self._file_of)

    def tensor(self, key: str) -> Tensor:
        """A view of the mapped file, so only what is then used of it gets read."""
        return self._call("get_tensor", key)

    def slice(self, key: str) -> Any:
        return self._call("get_slice", key)

    def release(self) -> None:
        """Let go of the mapped files, so that the pages that have been read leave the process."""
        self._open_files = {}

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self._find(name)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # given bytes, json allows for a byte-order mark
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} is damaged: it must hold a JSON object")
        return content

    def _find(self, name: str) -> Path | None:
        folder = Path(self.source).expanduser()
        if folder.exists() or isinstance(self.source, os.PathLike) or str(self.source).startswith(("/", ".", "~")):
            path = folder / (self._hub_options.get("subfolder") or "") / name
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(str(self.source), name, **self._hub_options))
        except errors.EntryNotFoundError:
            return None

    def _open(self, name: str) -> Any:
        file = self._open_files.get(name)
        if file is None:
            path = self._find(name)
            if path is None:
                raise FileNotFoundError(f"{self.source} has no {name}")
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

    def _read_index(self) -> dict[str, str]:
        index = None if self._find(_WEIGHTS) else self.read_json(_INDEX)
        if index is None:
            return dict.fromkeys(self._open(_WEIGHTS).keys(), _WEIGHTS)
        files = _section(index, "weight_map", _INDEX)
        if not files or not all(isinstance(name, str) for name in files.values()):
            raise ValueError(f"{_INDEX} is damaged: weight_map must give the file of each tensor")
        return files

    def _read_settings(self) -> tuple[dict[str, Any], str]:
        """The quantisation settings, and the files they came from. Where files disagree, config.json counts."""
        found = {}
        for name in _SETTINGS_FILES:
            content = self.read_json(name) or {}
            found[name] = _section(content, "quantization", name) or content
        key = "quantization_config" if self.text_config.get("quantization_config") else "compression_config"
        found["config.json"] = _section(self.text_config, key, "config.json")
        settings = {key: value for content in found.values() for key, value in content.items()}
        return settings, " and ".join(name for name, content in found.items() if content) or "config.json"


def first(settings: Mapping[str, Any], *spellings: str, default: Any = None) -> Any:
    """A setting, under the first of its spellings that has a value."""
    return next((settings[key] for key in spellings if settings.get(key) is not None), default)


def _section(content: dict[str, Any], key: str, file: str) -> dict[str, Any]:
    section = first(content, key, default={})
    if not isinstance(section, dict):
        raise ValueError(f"{file} is damaged: {key} must be a JSON object, but is {section!r}")
    return section
