"""Loading by hub id, against a small hub that the test serves on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.lora.files import base_weights, factors, save

REPO, COMMIT, NEXT = "Wan-AI/Wan2.1-T2V-14B-Diffusers", "a" * 40, "b" * 40
SCRIPT = f"""
import json, os, sys, huggingface_hub, vcore

pipe = vcore.Pipeline({REPO!r})
print(pipe.describe(pipe.request(""))["preset"])
print(json.dumps([name for _, _, names in os.walk(pipe.checkpoint.folder) for name in names]))
print(len(pipe.generate("a ball", height=32, width=32, num_frames=5, num_inference_steps=1).frames))
try:
    vcore.load("nobody/nothing")
except vcore.VcoreError as error:
    print(error)
lora = {REPO!r} + "/loras"
print(pipe.describe(pipe.request("", lora=lora))["lora"][0]["file"])
huggingface_hub.constants.HF_HUB_OFFLINE = True
vcore.lora._files._fetch.cache_clear()
print(type(vcore.load({REPO!r}, lora=lora).part("dit")).__name__)

huggingface_hub.constants.HF_HUB_OFFLINE = False
print(vcore.Pipeline({REPO!r}, revision="next").checkpoint.folder.name)
try:
    vcore.Pipeline({REPO!r} + "@absent")
except vcore.VcoreError as error:
    print(error)
huggingface_hub.get_session().get(os.environ["HF_ENDPOINT"] + "/publish")
print(vcore.Pipeline({REPO!r}).checkpoint.folder.name)
huggingface_hub.constants.HF_HUB_OFFLINE = True
print(vcore.load({REPO!r}).checkpoint.folder.name)
"""


@pytest.fixture
def hub(checkpoint):
    for extra in ("assets/poster.png", "transformer/diffusion_pytorch_model.bin", "vae/other.safetensors"):
        (checkpoint / extra).parent.mkdir(exist_ok=True)
        (checkpoint / extra).write_text(extra)
    save(checkpoint / "loras/ink.safetensors", factors(base_weights(checkpoint), ["proj_out"]))
    files = {str(path.relative_to(checkpoint)): path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
    digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    sent, published = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            published.extend([path] if path == "/publish" else [])
            commit = NEXT if NEXT in path or "/next" in path or (published and COMMIT not in path) else COMMIT
            status, headers, name = 200, {"X-Repo-Commit": commit}, path.partition(f"/resolve/{commit}/")[2]
            if path.endswith("/absent"):
                body, status, headers = b"{}", 404, {"X-Error-Code": "RevisionNotFound"}
            elif REPO not in path:
                body, status, headers = b"{}", 404, {"X-Error-Code": "RepoNotFound"}
            elif name:
                body, headers["ETag"] = files[name], f'"{digests[name]}"'
                sent.extend([name] if self.command == "GET" else [])
            elif "/tree/" in path:
                body = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
            else:
                body = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for header in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", files, sent
        server.shutdown()


def test_a_hub_id_fetches_only_what_is_needed_picks_its_preset_and_works_offline(hub, tmp_path):
    endpoint, files, sent = hub
    environment = {**os.environ, "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    environment |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    preset, early, frames, refusal, lora, offline, named, absent, online, cached = result.stdout.splitlines()
    assert lora == f"{REPO}@{COMMIT}/loras/ink.safetensors"
    assert (named, online, cached) == (NEXT, NEXT, COMMIT)
    assert "no branch, tag or commit named 'absent'" in absent
    assert (preset, frames, offline) == ("wan2.1-t2v-14b", "5", "WanDiT")
    assert all(name.endswith(".json") for name in json.loads(early))
    assert "'nobody/nothing' is neither a folder nor a repository" in refusal
    unneeded = {"assets/poster.png", "transformer/diffusion_pytorch_model.bin", "vae/other.safetensors"}
    assert sorted(sent) == sorted(files.keys() - unneeded)
