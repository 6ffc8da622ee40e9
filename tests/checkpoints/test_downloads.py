"""Loading from a Hub that the tests serve on loopback."""

import collections
import hashlib
import http.server
import json
import os
import re
import threading

import pytest
import tiny
import torch
from tiny import assert_same, logits

import moe_ops.hf

OLD, NEW = "a" * 40, "b" * 40
HUB_CLIENT = """
import json, sys, time, torch, moe_ops.hf

time.sleep = lambda seconds: None  # between the client's retries

def run(name, **options):
    try:
        model = moe_ops.hf.from_pretrained(name, quantize="int8-g32", **options)
    except Exception as error:
        return str(error)
    return model(torch.tensor([json.loads(sys.argv[1])])).logits.tolist()

loads = {"moving": run("me/moving"), "forced": run("me/forced", force_download=True), "down": run("me/down")}
loads["flaky"] = run("me/flaky")
loads |= {"mirror": run("me/mirror"), "forced mirror": run("me/mirror", force_download=True)}
print(json.dumps(loads | {"uncached": run("me/uncached", local_files_only=True)}))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """me/moving gets a new commit once its weights have been fetched, me/down answers 503, and me/flaky does for
    optional files. me/mirror answers a bare 404 for a file that it lacks."""

    def do_GET(self):
        path, server = self.path.partition("?")[0], self.server
        if "/me/down" in path or ("/me/flaky" in path and "quant" in path):
            return self.answer(503)
        match = re.fullmatch(r"(?:/api/models)?/me/(\w+)(?:/(resolve|revision|tree)/(\w+)/?(.*))?", path)
        if match is None:
            return self.answer(404)
        repo, kind, commit, name = match.groups()
        if commit not in (OLD, NEW):
            commit = NEW if repo == "moving" and server.fetches[repo, "model.safetensors"] else OLD
        files = {file.name: file.read_bytes() for file in (server.folder / commit).iterdir()}
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            return self.answer(200, json.dumps(tree).encode())
        if kind != "resolve":
            info = {"id": f"me/{repo}", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, json.dumps(info).encode())
        if name not in files and repo == "mirror":
            return self.answer(404)
        if name not in files:
            return self.answer(404, headers={"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        server.fetches[repo, name] += self.command == "GET"
        return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *unused):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The logits or the error of each load from a Hub on loopback, the fetches, and the first commit's logits."""
    folder = tmp_path_factory.mktemp("hub")
    for seed, commit in enumerate((OLD, NEW)):
        tiny.qwen3(seed).save_pretrained(folder / commit)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetches = folder, collections.Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept = {k: v for k, v in os.environ.items() if not re.search("^HF_|^HUGGING|^TRANSFORMERS_|_PROXY$", k.upper())}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(folder / "home")}
        try:
            loads = tiny.python(HUB_CLIENT, tiny.TOKENS, environment=kept | own | {"HF_HUB_DISABLE_TELEMETRY": "1"})
        finally:
            server.shutdown()
    return loads, server.fetches, logits(moe_ops.hf.from_pretrained(folder / OLD, quantize="int8-g32"))


def test_hub_load_keeps_to_one_commit(hub):
    """A push during the load does not mix two commits in one model."""
    loads, _, wanted = hub
    assert isinstance(loads["moving"], list), loads["moving"]
    assert_same(torch.tensor(loads["moving"]), wanted)


def test_hub_load_fetches_a_shard_once(hub):
    """force_download fetches each file once, however many layers it holds."""
    loads, fetches, wanted = hub
    assert isinstance(loads["forced"], list), loads["forced"]
    assert_same(torch.tensor(loads["forced"]), wanted)
    assert fetches["forced", "model.safetensors"] == 1


@pytest.mark.parametrize("load", ["mirror", "forced mirror"])
def test_a_bare_404_for_an_optional_file_is_no_outage(hub, load):
    loads, _, wanted = hub
    assert isinstance(loads[load], list), loads[load]
    assert_same(torch.tensor(loads[load]), wanted)


@pytest.mark.parametrize("load", ["down", "flaky", "uncached"])
def test_hub_out_of_reach(hub, load):
    """An outage, or an empty cache with local_files_only, is reported as such and not as a missing file."""
    cause = "local cache" if load == "uncached" else "cannot reach the Hub"
    assert re.search(cause, hub[0][load], re.IGNORECASE), hub[0][load]
