"""`moe-ops quantize`, and the options that all commands share."""

import os
import signal
import subprocess
import sys

import huggingface_hub
import pytest
import tiny
import torch
from tiny import assert_same, logits

import moe_ops.hf
from moe_ops import cli
from moe_ops.checkpoints.writing import FolderWriter
from moe_ops.cli.workload import parse_layer

SIZES = dict(hidden_size=64, intermediate_size=64, num_local_experts=4, num_experts_per_tok=2, num_key_value_heads=2)


@pytest.fixture
def source(tmp_path):
    tiny.qwen3().save_pretrained(tmp_path / "source", max_shard_size="100KB")
    (tmp_path / "source" / "tokenizer.json").write_text("{}")
    return tmp_path / "source"


def run(*arguments):
    cli.main(["quantize", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("model_type", "arguments", "format"),
    [
        ("mixtral", [], "int4-sym"),
        ("mixtral", ["--format", "int4-g32", "--zero-point"], "int4-g32"),
        ("granitemoe", ["--format", "nvfp4"], "nvfp4"),
        ("mixtral", ["--format", "fp8"], "fp8"),
        ("gpt_oss", ["--format", "fp8-token"], "fp8-token"),
        ("llama4_text", ["--format", "mxfp4"], "mxfp4"),
    ],
)
def test_it_rounds_as_loading_does(model_type, arguments, format, tmp_path, device, capsys):
    tiny.build(model_type, head_dim=32, intermediate_size_mlp=64, **SIZES).save_pretrained(tmp_path / "source")
    run(tmp_path / "source", tmp_path / "folder", "--device", device, *arguments)
    assert "8/8" in capsys.readouterr().err
    wanted = moe_ops.hf.from_pretrained(tmp_path / "source", quantize=format, device_map=device).cpu()
    assert_same(logits(moe_ops.hf.from_pretrained(tmp_path / "folder")), logits(wanted), 1e-5)


def test_a_sharded_source_and_its_tokenizer(source, tmp_path):
    run(source, tmp_path / "folder", "--format", "int8")
    wanted = logits(moe_ops.hf.from_pretrained(source, quantize="int8"))
    assert_same(logits(moe_ops.hf.from_pretrained(tmp_path / "folder")), wanted, 1e-5)
    assert {"tokenizer.json", "generation_config.json"} <= {path.name for path in (tmp_path / "folder").iterdir()}


def test_nothing_is_overwritten(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "notes").write_text("mine")
    run(source, tmp_path / "done")
    before = contents(tmp_path)
    for folder in (source, tmp_path / "link", source / ".." / "source", tmp_path / "done", tmp_path / "notes"):
        with pytest.raises(SystemExit, match=r"nothing is overwritten|File exists"):
            run(source, folder)
    with pytest.raises(SystemExit, match="quantised already"):
        run(tmp_path / "done", tmp_path / "again")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--format", "int3"], "int3"),
        (["--format", "fp8-static"], "calibration"),
        (["--format", "fp8", "--zero-point"], "zero_point"),
        (["--device", "cuda:63"], "cuda:63, but torch finds"),
    ],
)
def test_bad_options_are_named_before_the_source_is_read(arguments, complaint, tmp_path):
    with pytest.raises(SystemExit, match=complaint):
        run(tmp_path / "absent", tmp_path / "folder", *arguments)
    assert not any(tmp_path.iterdir())


def test_a_bad_weight_is_named(tmp_path):
    model = tiny.qwen3()
    model.model.layers[1].mlp.experts.down_proj.data[3, 0, 0] = torch.nan
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(SystemExit, match=r"expert 3 of model\.layers\.1\.mlp\.experts.*NaN"):
        run(tmp_path / "source", tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_model_and_can_be_repeated(number, source, tmp_path, monkeypatch, request):
    # A shell starts background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    left_by_a_kill = {}

    def interrupt(writer, config):
        left_by_a_kill.update(contents(folder))
        signal.raise_signal(number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(FolderWriter, "finish", interrupt)
        run(source, folder)
    assert contents(folder) == {folder / "notes.txt": b"mine"}

    assert len(left_by_a_kill) > 3 and not any(path.name == "config.json" for path in left_by_a_kill)
    for path, content in left_by_a_kill.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    run(source, folder)
    assert all(path.is_file() for path in folder.iterdir()) and (folder / "notes.txt").read_text() == "mine"
    assert logits(moe_ops.hf.from_pretrained(folder)).isfinite().all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_flat_in_the_number_of_layers(tmp_path):
    """The deep model's 18 more layers take 127 MB, and 42 MB when quantised."""
    for layers in (2, 20):
        model = tiny.qwen3(hidden_size=256, moe_intermediate_size=256, num_experts=8, num_hidden_layers=layers)
        model.save_pretrained(tmp_path / str(layers))
    script = """
from moe_ops import cli
for name in ("2", "20"):
    cli.main(["quantize", name, name + "-int8", "--format", "int8", "--device", "cpu"])
    print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")), end="")
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    output = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, check=True, capture_output=True
    ).stdout
    shallow, deep = (int(line.split()[1]) for line in output.splitlines() if line.startswith(b"VmHWM"))
    assert deep - shallow < 12_000  # KiB


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"moe-ops {moe_ops.__version__}\n"


def test_a_layer_may_be_a_hub_id(source, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name: {"acme/moe-1.5b": source}[repo] / name)
    assert parse_layer("acme/moe-1.5b")[1:5] == (4, 2, 128, 64)


def test_a_numbered_gpu_becomes_the_current_one(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr("moe_ops.cli.bench.bench", lambda **options: calls.append(options["device"]))
    cli.main(["bench", "--device", "cuda:1"])
    assert calls == [torch.device("cuda:1"), "cuda"]
    with pytest.raises(SystemExit, match="only cuda:0, cuda:1"):
        cli.main(["bench", "--device", "cuda:2"])
