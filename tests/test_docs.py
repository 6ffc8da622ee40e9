"""The manual's code runs, its commands parse and its links lead somewhere.

A page's Python blocks run in order, in one namespace. One that follows `<!-- not run: why -->` is only parsed.
"""

import re
import shlex
from pathlib import Path

import pytest
import torch

from moe_ops import cli
from moe_ops.contract import ops

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(<!-- not run: .* -->\n+)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)


@pytest.fixture(params=[*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def page(request):
    return request.param


def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "manual"}
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.enable_grad():  # which a page may turn off
        for block in BLOCK.finditer(text):
            if block[2] == "python":
                code = compile("\n" * text.count("\n", 0, block.start(3)) + block[3], page, "exec")
                if not block[1]:
                    exec(code, namespace)


def test_commands_and_links(page):
    text = page.read_text(encoding="utf-8")
    for command in re.findall(r"^moe-ops (.*)", text.replace("\\\n", ""), re.MULTILINE):
        assert cli._parser().parse_args(shlex.split(command, comments=True)).command
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", BLOCK.sub("", text))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_argument_is_described():
    text = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
    names = [argument.name for op in (ops.fused_experts, ops.route) for argument in op.default._schema.arguments]
    assert [name for name in names if not re.search(rf"[`( ]{name}[`,=]", text)] == []
