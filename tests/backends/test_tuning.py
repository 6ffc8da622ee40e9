"""The tuning file, and the search that writes it. The search is given made-up times, so nothing here is timed."""

import contextlib
import json
import math
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from reference import Backend, make_case

import moe_ops
from moe_ops import cli, dispatch, tuning
from moe_ops.backends.choose import load
from moe_ops.cli import tune
from moe_ops.cli.workload import Workload, parse_layer
from moe_ops.contract import bind_experts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAME = tuning.device_name(torch.device(DEVICE))
CONTENT = {"moe_ops_tuning": 1, "device": NAME, "backends": {"a layer": "triton"}, "tiles": {}}
TEXT = json.dumps(CONTENT, indent=1)


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_OPS_TUNING", str(tmp_path / "tuning.json"))
    restart()
    yield tmp_path / "tuning.json"
    restart()


def restart():
    tuning.settings.cache_clear()
    dispatch.forget_plans()


def tiles_for(case):
    return load("triton").plan_experts(bind_experts(*case.arguments, **case.options)).args[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_editors_save_it(path, encoding, newline):
    path.write_text(TEXT, encoding, newline=newline)
    assert tuning.settings(NAME) == ({"a layer": "triton"}, {})


DAMAGED = {
    "empty": "",
    "cut": TEXT[:40],
    "zeroed": "\0" * 63,
    "a list": "[]",
    "another program's": '{"BLOCK_SIZE_M": 16}',
    "newer": json.dumps(CONTENT | {"moe_ops_tuning": 2}),
    "another GPU's": json.dumps(CONTENT | {"device": "other"}),
    "unknown back end": json.dumps(CONTENT | {"backends": {"a layer": ["fast"]}}),
    "no tiles": json.dumps(CONTENT | {"tiles": None}),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_gets_one_warning_and_the_defaults(path, damage):
    case = make_case(Backend("triton", DEVICE))
    default = tiles_for(case)
    path.write_text(DAMAGED[damage])
    restart()
    with pytest.warns(UserWarning, match=re.escape(str(path))) as caught:
        assert tiles_for(case) == tiles_for(case.first(4)) == default
    assert len(caught) == 1
    with pytest.raises(ValueError, match=re.escape(str(path))):
        tuning.update(NAME, backends={}, tiles={})
    assert path.read_text() == DAMAGED[damage]


def test_saved_tiles_are_run_unless_the_call_is_batch_invariant():
    case = make_case(Backend("triton", DEVICE), tokens=40)
    call = bind_experts(*case.arguments)
    default, other, *_ = load("triton").candidate_tiles(call)
    tuning.update(NAME, backends={}, tiles={load("triton").tuning_key(call): other})
    assert tiles_for(case) == other
    assert tiles_for(case.replace(batch_invariant=True)) == default
    case.check()


@pytest.mark.parametrize("tiles", [[[16, 7, 7, 4, 2, False]] * 2, "fast", 3])
def test_tiles_that_tuning_could_not_have_written_are_not_run(path, tiles):
    case = make_case(Backend("triton", DEVICE))
    call = bind_experts(*case.arguments)
    tuning.update(NAME, backends={}, tiles={load("triton").tuning_key(call): tiles})
    with pytest.warns(UserWarning, match=re.escape(str(path))) as caught:
        assert tiles_for(case) == tiles_for(case) == load("triton").candidate_tiles(call)[0]
    assert len(caught) == 1


def test_an_update_keeps_other_layers_and_drops_what_no_longer_wins():
    tuning.update(NAME, backends={"a": "triton", "b": "hopper"}, tiles={})
    tuning.update(NAME, backends={"b": None, "c": "streaming"}, tiles={"d": None})
    assert tuning.read(NAME) == ({"a": "triton", "c": "streaming"}, {})


def test_an_interrupted_write_leaves_the_old_file_whole(path, monkeypatch):
    def write_half(self, text):
        self.write_bytes(text[:20].encode())
        raise KeyboardInterrupt

    path.write_text(TEXT)
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(KeyboardInterrupt):
        tuning.update(NAME, backends={"b": "hopper"}, tiles={})
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], TEXT)


@pytest.mark.parametrize(("gain", "is_kept"), [(1.01, False), (1.2, True)])
def test_the_search_keeps_only_what_beats_the_default(monkeypatch, gain, is_kept):
    workload, triton = Workload(parse_layer("4,2,64,64"), "bf16", DEVICE), load("triton")
    call = tune._call(workload, 2)
    key, best = triton.tuning_key(call), triton.candidate_tiles(call)[2]

    def made_up_time(workload, backend, tokens):
        if backend == "triton":
            return 10 / gain if triton.tuning.get(key) == best else 10
        return 10 if backend == "streaming" else math.inf

    monkeypatch.setattr(tune, "_time", made_up_time)
    monkeypatch.setattr(tune, "choose", lambda call: moe_ops.functional.Choice("streaming", "the default"))
    backends, tiles = tune.search(workload, [2])
    assert backends == {tuning.backend_key(call): "triton" if is_kept else None}
    assert tiles == {key: best if is_kept else None}
    assert not triton.tuning


@pytest.mark.gpu
def test_the_chooser_follows_the_file(path):
    case = make_case(Backend("auto", "cuda"), tokens=4)
    tuning.update(NAME, backends={tuning.backend_key(bind_experts(*case.arguments)): "triton"}, tiles={})
    choice = moe_ops.explain(*case.first(3).arguments)
    assert (choice.backend, str(path) in choice.reason) == ("triton", True)
    assert str(path) not in moe_ops.explain(*case.first(2).arguments).reason


@pytest.mark.gpu
def test_tune_writes_a_file_that_later_calls_accept(path, monkeypatch):
    candidates = load("triton").candidate_tiles
    monkeypatch.setattr(load("triton"), "candidate_tiles", lambda call: candidates(call)[:2])  # each is a compilation
    cli.main(["tune", "4,2,64,32", "--tokens", "1", "4"])
    assert json.loads(path.read_text())["device"] == NAME
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "moe_ops")
        make_case(Backend("auto", "cuda"), tokens=4).check()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tune_says_that_it_needs_a_gpu():
    with pytest.raises(SystemExit, match="without a GPU"):
        cli.main(["tune", "granite-1b"])


def test_runs_that_end_at_once_lose_no_entry(monkeypatch):
    read, both_have_read = tuning.read, threading.Barrier(2)

    def read_and_wait(name):
        settings = read(name)
        with contextlib.suppress(threading.BrokenBarrierError):
            both_have_read.wait(0.3)
        return settings

    monkeypatch.setattr(tuning, "read", read_and_wait)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda key: tuning.update(NAME, backends={key: "triton"}, tiles={}), "ab"))
    assert read(NAME).backends == {"a": "triton", "b": "triton"}
