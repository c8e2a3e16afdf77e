"""Repositories, on a stand-in for the hub that the real client talks to."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

from sametoken import LLM
from tests.support.adapters import adapted
from tests.support.gguf_blocks import write_quantized, write_splits

LOAD = """
import sys, sametoken
for name in sys.argv[1:]:
    try:
        print(sametoken.LLM(name).fingerprint)
    except sametoken.errors.ModelError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlparse(self.path).path)
        commit = found[0] if (found := re.search("[12]{40}", path)) else self.server.commit
        if "/resolve/" in path:
            name = path.partition("/resolve/")[2].partition("/")[2]
            body = files[name]
            self.server.downloaded.add(name)
        elif "/tree/" in path and found and not self.server.lists_commits:
            self.send_error(404)
            return
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps({"id": "owner/repo", "sha": self.server.commit}).encode()
        self.send_response(200)
        headers = {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloaded, server.commit, server.lists_commits = set(), "1" * 40, True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def load(hub, tmp_path):
    def load(*names, **more):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", LOAD, *names]
        result = subprocess.run(command, env=os.environ | settings | more, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return load


def test_only_a_models_own_files_are_downloaded_and_only_if_the_hub_lists_them(hub, load, checkpoint, llm):
    needed = {path.name: path.read_bytes() for path in checkpoint().iterdir()}
    hub.files, hub.lists_commits = needed | {"model.onnx": b""}, False
    assert "the download failed" in load("owner/repo")[0]
    hub.lists_commits = True
    assert load("owner/repo", "owner/repo") == [llm.fingerprint] * 2
    assert hub.downloaded == set(needed)


def test_only_the_chosen_file_is_downloaded_and_then_it_loads_offline(hub, load, tmp_path):
    files = [write_quantized(tmp_path / f"{seed}.gguf", kinds=["Q8_0"], seed=seed) for seed in (0, 1)]
    splits = {f"Q8_0/{each.name}": each.read_bytes() for each in write_splits(files[1], tmp_path / "a[1]-Q8_0.gguf")}
    hub.files = {"config.json": b"{}", "a-Q4_K_M.gguf": files[0].read_bytes(), "a-Q4_K_S.gguf": b"", **splits}
    fingerprints = []
    for file in files:
        with LLM(file) as llm:
            fingerprints.append(llm.fingerprint)
    assert load("owner/repo") == fingerprints[:1]
    hub.commit = "2" * 40  # the next file must come from the cached commit, or the first would be lost
    loaded, refusal = load("owner/repo:q8_0", "owner/repo:Q6_K")
    assert loaded == fingerprints[1]
    assert hub.downloaded == {"a-Q4_K_M.gguf", *splits}
    assert "Q8_0/a[1]-Q8_0-00001-of-00003.gguf, a-Q4_K_M.gguf, a-Q4_K_S.gguf. That is its cached commit" in refusal
    assert load("owner/repo:Q4_K_M", "owner/repo:Q8_0", HF_HUB_OFFLINE="1") == fingerprints


def test_an_adapter_on_the_hub_is_applied_beside_a_config_or_a_whole_model(hub, load, checkpoint, tmp_path):
    adapted(checkpoint(), target_modules="all-linear").save_pretrained(alone := tmp_path / "adapter")
    own, base = ({path.name: path.read_bytes() for path in each.iterdir()} for each in (alone, checkpoint()))
    with LLM(alone) as llm:
        hub.files = own | {"config.json": base["config.json"]}
        assert load("owner/config") == [llm.fingerprint]
        hub.files = own | base
        assert load("owner/whole") == [llm.fingerprint]
        assert load("owner/config", "owner/whole", HF_HUB_OFFLINE="1") == [llm.fingerprint] * 2
