"""Imports go one way. Those inside functions count too, so that no cycle can hide there."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A part of moe_ops may import itself and the lines above its own.
LAYERS = [
    ["contract", "_C", "_cpu"],
    ["quant", "tuning"],
    ["backends"],
    ["dispatch", "functional"],
    ["checkpoints"],
    ["nn"],
    ["offload", "parallel"],
    ["warming"],
    ["hf", "compat"],
    ["hub", "__init__"],
    ["cli"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


def test_each_part_imports_only_those_below_it():
    wrong = []
    for path in (ROOT / "moe_ops").rglob("*.py"):
        own = path.relative_to(ROOT / "moe_ops").parts[0].removesuffix(".py")
        for package, *names in imports(path):
            part = names[0] if names and names[0] in LEVELS else "__init__"
            goes_up = package == "moe_ops" and part != own and LEVELS[part] >= LEVELS[own]
            if goes_up or (package == "torch_library" and own != "contract"):
                wrong.append(f"{path.relative_to(ROOT)} imports {'.'.join([package, *names])}")
    assert wrong == []


def test_the_contract_imports_only_torch_and_the_standard_library():
    packages = {names[0] for path in (ROOT / "torch_library").rglob("*.py") for names in imports(path)}
    assert packages - sys.stdlib_module_names == {"torch", "torch_library"}
