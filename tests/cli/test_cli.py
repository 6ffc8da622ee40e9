"""The `moe-ops` command and the scripts in `benchmarks/`. `moe-ops tune` is in test_tuning.py."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import summary
from moe_ops import cli
from moe_ops.cli import results, timing
from moe_ops.cli.workload import Workload, parse_layer

CONFIG = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64}
CONFIG |= {"moe_intermediate_size": 32, "intermediate_size": 999, "hidden_act": "silu"}
TEXT = json.dumps(CONFIG, indent=2)


def test_info_gives_a_reason_for_each_back_end_that_does_not_work(capsys):
    cli.main(["info"])
    states = dict(re.findall(r"^  (\w+) +(.*)", capsys.readouterr().out, re.MULTILINE))
    assert list(states) == ["torch", "cpu", "streaming", "ampere", "hopper", "triton"]
    assert states.pop("torch") == "works"
    assert re.fullmatch(r"works: (avx512|avx2|portable) on \d+ threads?", states.pop("cpu"))
    for state in states.values():
        assert state.startswith("unavailable: ") or torch.cuda.is_available()


def test_bench_writes_a_table_and_a_csv_file(device, tmp_path, capsys):
    path = tmp_path / "new folder" / "times.csv"
    cli.main(["bench", "4,2,128,64", "--format", "int4", "--tokens", "1", "5", "--device", device, "--csv", str(path)])
    rows = results.read_csv(path)
    cells = [(row["tokens"], row["implementation"]) for row in rows]
    assert cells == [(tokens, name) for tokens in "15" for name in ("moe_ops", "torch_grouped_mm")]
    assert float(rows[2]["tflops"]) == pytest.approx(2 * 10 * 3 * 128 * 64 / float(rows[2]["us"]) / 1e6, rel=1e-3)
    ratio = capsys.readouterr().out.split()[-1].removesuffix("x")
    assert float(ratio) == pytest.approx(float(rows[3]["us"]) / float(rows[2]["us"]), abs=0.006)


@pytest.mark.parametrize(
    "format",
    ["bf16", "fp32", "int4-g32/fp16", "int4-row", "int8", "int8-token", "fp8", "fp8-static", "mxfp4", "nvfp4"],
)
def test_a_workload_passes_its_check_and_a_wrong_kernel_does_not(format):
    workload = Workload(parse_layer("4,2,160,96,swigluoai"), format, "cpu")
    (call,) = workload.implementations()
    assert 0.05 < call(*workload.batch(9)).float().std() < 20
    assert timing.check(workload, [call], 9) < 0.025
    with pytest.raises(ValueError, match="wrong result at 9 tokens"):
        timing.check(workload, [lambda x, weights, ids: call(x, weights.flip(1), ids)], 9)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        json.dumps({"model_type": "wrapper", "hidden_size": 7, "text_config": CONFIG}).encode(),
    ],
    ids=["clean", "byte-order mark", "CRLF", "UTF-16", "nested"],
)
def test_a_config_as_editors_save_it(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    for path in (tmp_path, tmp_path / "config.json"):
        assert parse_layer(str(path)) == ("qwen3_moe", 4, 2, 64, 32, "silu")


@pytest.mark.parametrize(
    "content",
    ["", TEXT[:50], "[1]", TEXT.replace("num_experts", "other"), TEXT.replace("64", '"64"'), TEXT.replace("silu", "?")],
    ids=["empty", "cut", "a list", "no experts", "text for a size", "unknown activation"],
)
def test_a_damaged_config_fails_by_name(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(SystemExit, match=re.escape(str(tmp_path))):
        cli.main(["bench", str(tmp_path)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench qwen3", "not a preset"),
        ("bench 2,4,64,64", "top_k of at most its 2 experts"),
        ("bench 4,2,64,64,swish", "activation"),
        ("bench 4,2,64,64 --format int3", "format must be"),
        ("bench 4,2,64,64 --format int4/fp8", "activations must be"),
        ("bench 4,2,64,64 --backend hopper --device cpu", "declines"),
        ("bench 4,2,64,64 --chart times.txt", "times.txt|matplotlib"),
    ],
)
def test_a_mistake_gets_one_line_and_no_measurement(arguments, message, capsys):
    with pytest.raises(SystemExit, match=f"^moe-ops bench: .*({message})"):
        cli.main(arguments.split())
    assert not re.search(r"\dx$", capsys.readouterr().out, re.MULTILINE)


def test_demo_generates_with_both_implementations(device, tmp_path, capsys):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    sizes = {"vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(**CONFIG, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    words = tokenizers.models.WordLevel({f"word{index}": index for index in range(8)}, "word0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(tmp_path)
    cli.main(["demo", "--model", str(tmp_path), "--prompt", "word1", "--tokens", "3", "--device", device])
    printed = capsys.readouterr().out
    assert len(re.findall(r"word\d", printed.partition("> word1")[2])) == 3
    assert re.search(r"moe_ops: [\d.]+ tokens a second\ntransformers' default, \w+: [\d.]+ tokens a second", printed)


def test_the_summary_takes_medians_and_the_best_peer(tmp_path, capsys):
    times = [("moe_ops", 1, us) for us in (10, 99, 9)] + [("a", 1, 40), ("b", 1, 50)]
    times += [("moe_ops", 256, 8), ("a", 256, 30), ("b", 256, 2)]
    case = {"layer": "tiny", "format": "int4", "routing": "skewed", "gpu": "none"}
    rows = [case | {"implementation": name, "tokens": tokens, "us": us} for name, tokens, us in times]
    results.write_csv(rows, tmp_path / "times.csv")
    summary.report(results.read_csv(tmp_path / "times.csv"))
    printed = capsys.readouterr().out
    assert "geometric mean 1.000 over 2 cells, 0.250 from 256 tokens; lowest 0.25 (tiny int4, 256 tokens)" in printed
    assert "Below 0.97: tiny int4, 256 tokens: 0.25" in printed
    assert re.search(r"\| +40.0 a \| +2.0 b \|", printed)
    assert "time falls by 20% from 1 to 256 tokens" in printed
    pytest.importorskip("matplotlib")
    results.draw_chart(rows, tmp_path / "times.svg")
    assert "tiny, int4" in (tmp_path / "times.svg").read_text()


def test_the_benchmark_runs_each_implementation_in_a_process(tmp_path):
    command = [sys.executable, "-m", "benchmarks.run", "--cases", "4,2,64,64:bf16", "--tokens", "3", "--runs", "2"]
    command += ["--peers", "torch_grouped_mm", "--csv", tmp_path / "times.csv"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    names = sorted(row["implementation"] for row in results.read_csv(tmp_path / "times.csv"))
    assert names == ["moe_ops", "moe_ops", "torch_grouped_mm", "torch_grouped_mm"]
