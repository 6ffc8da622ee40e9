"""The manual's code runs, its commands parse and its links lead somewhere.

A page's Python blocks run in order, in one namespace that starts with a small layer's tensors. One that follows
`<!-- not run: why -->` is held only to the names and signatures of what it calls in moe_ops.
"""

import ast
import inspect
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import torch
from reference import Backend, make_case

from moe_ops import cli
from moe_ops.contract import ops

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(<!-- not run: .* -->\n+)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)


@pytest.fixture(params=[*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def page(request):
    return request.param


def check_calls(tree):
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if name := re.fullmatch(r"(?:moe_ops\.|(?=compat\.|parallel\.))([\w.]+)", ast.unparse(call.func)):
            function = pkgutil.resolve_name(f"moe_ops.{name[1]}")
            inspect.signature(function).bind(*call.args, **{word.arg: word for word in call.keywords if word.arg})


def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(page)


@pytest.mark.parametrize("released", sorted(ROOT.glob("tests/released/manual/*.md")), ids=lambda path: path.name)
def test_the_python_blocks_of_the_first_release(released, tmp_path, monkeypatch):
    today = [*ROOT.glob(released.name), *ROOT.glob(f"docs/{released.name}")]
    if today and set(python_blocks(released)) <= set(python_blocks(today[0])):
        pytest.skip("today's page has the same blocks")
    monkeypatch.chdir(tmp_path)
    run_blocks(released)


def python_blocks(page):
    return [block[0] for block in BLOCK.finditer(page.read_text(encoding="utf-8")) if block[2] == "python"]


def run_blocks(page):
    case = make_case(Backend("auto", "cuda" if torch.cuda.is_available() else "cpu"), experts=8, hidden=128)
    namespace = {"torch": torch, "logits": case.x[:, :8], **vars(case)}
    text = page.read_text(encoding="utf-8")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.enable_grad():  # which a page may turn off
        for block in BLOCK.finditer(text):
            if block[2] == "python":
                tree = ast.parse("\n" * text.count("\n", 0, block.start(3)) + block[3], page)
                check_calls(tree)
                if not block[1]:
                    exec(compile(tree, page, "exec"), namespace)


def test_commands_and_links(page):
    text = page.read_text(encoding="utf-8")
    for command in re.findall(r"^moe-ops (.*)", text.replace("\\\n", ""), re.MULTILINE):
        assert cli._parser().parse_args(shlex.split(command, comments=True)).command
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", BLOCK.sub("", text))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_argument_is_described():
    text = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
    described = ops.fused_experts, ops.route, ops.fused_moe, ops.linear
    names = [argument.name for op in described for argument in op.default._schema.arguments]
    assert [name for name in names if not re.search(rf"[`( ]{name}[`,=]", text)] == []
