"""The file that `moe-ops tune` writes for one kind of GPU. It holds only what beat the defaults.

{"moe_ops_tuning": 1, "device": name, "backends": {backend_key: name}, "tiles": {Triton's tuning_key: tiles}}
"""

import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import SoftFileLock

from . import contract
from .contract import ExpertsCall

VERSION = 1
BACKENDS = tuple(name for name, backend in contract.BACKENDS.items() if backend.is_tuned)


class Settings(NamedTuple):
    backends: dict[str, str]
    tiles: dict[str, Any]


class Record(NamedTuple):
    backend: str
    path: Path


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def path_for(name: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MOE_OPS_TUNING") or Path(cache, "moe_ops", re.sub(r"\W+", "-", name) + ".json"))


def backend_key(call: ExpertsCall) -> str:
    """Token counts share a key from one power of two to the next."""
    experts, rows = call.w1.values.shape[:2]
    return (
        f"top {call.top_k} of {experts}, {call.w1.format} {rows}x{call.hidden_size}, "
        f"{call.w2.format} {call.hidden_size}x{call.intermediate_size}, {str(call.dtype).removeprefix('torch.')}, "
        f"up to {1 << (len(call.hidden_states) - 1).bit_length()} tokens"
    )


def lookup(call: ExpertsCall) -> Record | None:
    """The back end that was fastest on calls like this one. It may still decline this one's strides."""
    name = device_name(call.hidden_states.device)
    backends = settings(name).backends
    backend = backends.get(backend_key(call)) if backends and not call.batch_invariant else None
    return None if backend is None else Record(backend, path_for(name))


def saved_tiles(device: torch.device, key: str, list_candidates: Callable[[], list[Any]]) -> dict[str, Any]:
    """`{key: tiles}` if the file has Triton tiles for that key. Only tiles that tuning could have tried are run."""
    name = device_name(device)
    held = settings(name)
    if key not in held.tiles:
        return {}
    for candidate in list_candidates():
        if list(map(list, candidate)) == held.tiles[key]:
            return {key: candidate}
    _warn(f"{path_for(name)} has tiles that this version cannot run, for '{key}'")
    held.backends.clear()
    held.tiles.clear()
    return {}


@functools.cache
def settings(name: str) -> Settings:
    """A device's file, read once in a process."""
    try:
        return read(name)
    except ValueError as error:
        _warn(str(error))
        return Settings({}, {})


def read(name: str) -> Settings:
    path = path_for(name)
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return Settings({}, {})
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as a tuning file: {error}") from None
    if not isinstance(content, dict) or "moe_ops_tuning" not in content:
        raise ValueError(f"{path} is not a tuning file of moe_ops")
    if content["moe_ops_tuning"] != VERSION:
        raise ValueError(
            f"{path} is a tuning file of version {content['moe_ops_tuning']!r}; this moe_ops reads {VERSION}"
        )
    if content.get("device") != name:
        raise ValueError(f"{path} was tuned on {content.get('device')!r}, not on {name!r}")
    backends, tiles = content.get("backends"), content.get("tiles")
    if not (isinstance(backends, dict) and isinstance(tiles, dict) and all(b in BACKENDS for b in backends.values())):
        raise ValueError(f"{path} is damaged: it must map keys to tiles, and to {' or '.join(BACKENDS)}")
    return Settings(backends, tiles)


def update(name: str, **changes: Mapping[str, Any]) -> None:
    """Set entries of `backends` and `tiles`, or remove them with None. The file is replaced whole or not at all."""
    path = path_for(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    # Another run may end between this one's read and its write. A soft lock also holds on network file systems.
    with SoftFileLock(path.with_name(f".{path.name}.lock"), timeout=60):
        content: dict[str, Any] = {"moe_ops_tuning": VERSION, "device": name}
        for section, entries in read(name)._asdict().items():
            content[section] = {key: value for key, value in (entries | dict(changes[section])).items() if value}
        try:
            draft.write_text(json.dumps(content, indent=1) + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _warn(problem: str) -> None:
    warnings.warn(f"moe_ops is using its default kernels and tiles, because {problem}", stacklevel=2)
