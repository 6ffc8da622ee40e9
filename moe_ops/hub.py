"""Writes this installation as a repository for the `kernels` library, with `compat`'s functions at its top level.

Each variant is a copy of both packages. Its operators have a namespace made from a hash of its files, because two
copies in one namespace would replace each other's kernels.
"""

import hashlib
import inspect
import json
import os
import shutil
import warnings
from pathlib import Path

from . import compat, contract
from .backends.cuda.extension import why_missing

NAME, VERSION = "moe-ops", 1  # the hub's version counts changes of the interface
_LEFT_OUT = ("cli", "hf", "hub.py")  # hf would take the installed package's place in transformers' tables
_TOP_LEVEL = f'''"""Fused Mixture-of-Experts kernels. The operators' own interface is under `moe_ops`."""

from . import moe_ops
from .moe_ops.compat import {", ".join(compat.__all__)}

__all__ = {json.dumps([*compat.__all__, "moe_ops"])}
'''
_CARD = f"""---
license: apache-2.0
tags: [kernels]
---

Fused Mixture-of-Experts kernels from moe_ops, with the interface of `kernels-community/moe`.

Exports: {", ".join(f"`{name}`" for name in compat.__all__)}.
"""


def build(directory: str | os.PathLike[str]) -> None:
    """Write the CPU and CUDA variants under `directory`, in place of those of an earlier build."""
    package, sources = Path(__file__).parent, _sources()
    extension = {f"moe_ops/{path.name}": path.read_bytes() for path in package.glob("_C.*so")}
    sources |= {f"moe_ops/{path.name}": path.read_bytes() for path in package.glob("_cpu.*so")}
    variants = {"cpu": sources, "cuda": sources | extension}
    folders = {backend: Path(directory, "build", f"torch-{backend}") for backend in variants}
    for folder in folders.values():
        if folder.exists() and not (folder / "moe_ops").is_dir():
            raise ValueError(f"{folder} holds another kernel: name a directory of its own for this one")
    if why_missing():
        warnings.warn("this moe_ops has no CUDA extension, so the repository will run on Triton alone", stacklevel=2)
    for backend, folder in folders.items():
        if folder.exists():
            shutil.rmtree(folder)
        for name, content in _variant(backend, variants[backend]).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    if not (card := Path(directory, "README.md")).exists():
        card.write_text(_CARD)


def _sources() -> dict[str, bytes]:
    files = {"__init__.py": _TOP_LEVEL.encode()}
    for package in (Path(__file__).parent, Path(inspect.getfile(contract.Format)).parent):
        for path in package.rglob("*.py"):
            if path.relative_to(package).parts[0] not in _LEFT_OUT:
                files[path.relative_to(package.parent).as_posix()] = path.read_bytes()
    return files


def _variant(backend: str, files: dict[str, bytes]) -> dict[str, bytes]:
    digest = hashlib.sha256(b"\0".join(name.encode() + b"\0" + files[name] for name in sorted(files)))
    identifier = f"_moe_ops_{backend}_{digest.hexdigest()[:12]}"
    metadata = {"name": NAME, "id": identifier, "version": VERSION, "license": "Apache-2.0"}
    metadata |= {"python-depends": [], "backend": {"type": backend}}
    changed = {"metadata.json": json.dumps(metadata, indent=2).encode() + b"\n"}
    for name, old, new in (
        ("moe_ops/contract.py", "from torch_library import", "from ..torch_library import"),
        ("torch_library/registry.py", 'NAMESPACE = "moe"', f'NAMESPACE = "{identifier}"'),
    ):
        if files[name].count(old.encode()) != 1:
            raise ValueError(f"{name} must say `{old}` once, for the build to rewrite it")
        changed[name] = files[name].replace(old.encode(), new.encode())
    return files | changed
