"""What the operator decides: who may ask, the limits, the storage, and the models."""

import io
import shutil
import sqlite3
import threading
import time

import numpy as np
import openai
import pytest
from PIL import Image
from websockets import InvalidStatus
from websockets.sync.client import connect

import vcore
from benchmarks.servers import read_video, until
from tests.docs import inputs
from tests.docs.pages import ROOT, snippets
from vcore.errors import VcoreError
from vcore_serve.attempt import Attempt
from vcore_serve.jobs import COMPLETED, RECEIVING, Jobs, new_id
from vcore_serve.server import serving
from vcore_serve.service import Service
from vcore_serve.settings import Settings

KEY = "correct-horse"


def test_other_sites_and_names_are_refused(start):
    api = start(worker=False)
    id, port = api.submit(), api.url.rpartition(":")[2]
    for headers in (
        {"Origin": "https://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": f"example.test:{port}", "Origin": f"http://example.test:{port}"},
        {"Host": "localhost.example.test"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert api.http.post("/v1/videos", data={"prompt": "a"}, headers=headers).status_code == 403, headers
        assert api.http.get(f"/v1/videos/{id}/content", headers=headers).status_code == 403, headers
    assert len(api.json("/v1/videos")["data"]) == 1
    for host in (f"localhost:{port}", f"[::1]:{port}"):
        assert api.http.get("/v1/videos", headers={"Host": host, "Origin": f"http://{host}"}).is_success
    assert api.http.get("/", headers={"Sec-Fetch-Site": "cross-site"}).is_success


def test_a_key_guards_all_but_the_page_and_health(start):
    api = start(worker=False, api_key=KEY)
    id = api.openai.videos.create(prompt="a swatch").id
    for path in ("/v1/videos", f"/v1/videos/{id}/content", "/v1/events", "/metrics", "/openapi.json", "/static/a/b"):
        assert api.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401, path
    assert all(api.http.get(path).is_success for path in ("/", "/static/studio.js", "/health"))
    cookie = api.http.post("/session", headers={"Authorization": f"Bearer {KEY}"}).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie and KEY not in cookie
    assert api.http.get("/v1/videos").is_success
    assert api.http.get("/v1/videos", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


def test_the_play_view_needs_the_key_and_our_own_page(start):
    api = start(worker=False, api_key=KEY)
    url, key = api.url.replace("http", "ws") + "/v1/play", {"Authorization": f"Bearer {KEY}"}
    for origin, headers in ((api.url, {}), ("https://example.test", key)):
        with (
            pytest.raises(InvalidStatus, match="403"),
            connect(url, origin=origin, additional_headers=headers, proxy=None),
        ):
            pass
    with connect(url, origin=api.url, additional_headers=key, proxy=None) as socket:
        socket.send("{}")
        assert b"is not a game" in socket.recv(60)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "set VCORE_API_KEY"),
        (["--api-key", "short"], "8 or more"),
        (["--database", "jobs.db"], "postgresql://"),
        (["--database", "postgresql:///jobs"], "needs --storage"),
        (["--loras", "absent"], "names a folder"),
        (["--max-upload", "plenty"], "max_upload"),
        (["--storage", "nonsense://x"], "cannot use --storage"),
        (["--set", "stepz=3"], "stepz"),
        (["-m", "demo", "-m", "demo"], "two models are named demo"),
    ],
)
def test_unsafe_or_wrong_settings_stop_it_from_starting(cli, flags, words, monkeypatch):
    monkeypatch.delenv("VCORE_API_KEY", raising=False)
    monkeypatch.setattr("vcore_serve.server.serving", lambda service: pytest.fail("it started"))
    code, _, err = cli("serve", "--data", "data", *flags)
    assert code == 1 and words in err


def test_uploads_the_queue_and_the_disk_have_limits(start):
    api = start(worker=False, max_upload=10_000, max_queue=2)
    with pytest.raises(openai.APIStatusError, match="--max-upload") as caught:
        api.openai.videos.create(prompt="a swatch", input_reference=bytes(10_000))
    unannounced = iter([b"prompt=", 10_000 * b"a"])
    response = api.http.post("/v1/videos", content=unannounced, headers={"content-type": "application/json"})
    assert caught.value.status_code == response.status_code == 413
    first, _ = api.submit(), api.submit()
    with pytest.raises(openai.RateLimitError, match="--max-queue"):
        api.openai.videos.create(prompt="a swatch")
    api.openai.videos.delete(first)
    id = api.submit()
    api.service.jobs.end(api.service.jobs.claim(id, "a worker"), COMPLETED, bytes=500)
    with pytest.raises(openai.RateLimitError, match="--max-disk"):
        (api := start(worker=False, max_disk=500)).openai.videos.create(prompt="a swatch")
    api.openai.videos.delete(id)
    assert api.submit()


def gif(size, milliseconds):
    first, second = (Image.new("RGB", size, colour) for colour in ("red", "blue"))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=[second], duration=milliseconds)
    return file.getvalue()


def test_a_clip_past_the_limit_is_refused_before_it_is_read(start, monkeypatch):
    api = start(worker=False, max_pixels=100_000)
    assert api.http.post("/v1/videos", data={"prompt": "a"}, files={"extend": gif((48, 32), 3500)}).is_success
    monkeypatch.setattr(vcore.Pipeline, "request", lambda *args, **settings: pytest.fail("it was read"))
    for name, clip, given in (
        ("extend", gif((48, 32), 60_000), {}),
        ("extend", gif((48, 32), 500), {"fps": 240, "size": "48x32"}),
        ("video", gif((640, 16), 500), {"height": 128}),
    ):
        error = api.http.post("/v1/videos", data={"prompt": "a", **given}, files={name: clip}).json()["error"]
        assert (error["param"], error["code"]) == (name, "too_large")


def test_a_job_whose_files_are_being_stored_has_its_place_in_the_queue(start, monkeypatch):
    api, statuses = start(worker=False, max_queue=1), []

    def put(file, key):
        statuses.append(api.http.post("/v1/videos", data={"prompt": "meanwhile"}).status_code)

    monkeypatch.setattr(api.service.jobs.storage, "put", put)
    video = api.openai.videos.extend(prompt="a swatch", seconds="1", video=gif((48, 32), 500))
    assert (video.status, statuses) == ("queued", [429])
    api.openai.videos.delete(video.id)
    assert api.submit()


def test_videos_are_kept_unless_they_expire(start):
    api = start()
    id, jobs = api.wait(api.submit())["id"], api.service.jobs
    jobs.add(abandoned := new_id(), RECEIVING, created_at=0, model="swatch", settings={}, inputs={}, format={})
    (jobs.storage.local / abandoned).mkdir()
    until(lambda: not (jobs.storage.local / abandoned).exists() and not jobs.tickets("SUCCESS"))
    assert api.content(id)
    video = start(worker=False, expire_hours=2).video(id)
    assert video["expires_at"] == video["completed_at"] + 7200
    api = start(worker=False, expire_hours=1e-6)
    until(lambda: not (jobs.storage.local / id).exists())
    assert api.json("/v1/videos")["data"] == []


def test_only_the_latest_attempt_has_a_result(start):
    api = start(worker=False)
    id, jobs = api.submit(), api.service.jobs
    first = jobs.claim(id, "silent")
    jobs.beat("alive", 60, {"models": []})
    jobs.recover()
    second = jobs.claim(id, "alive")
    assert not jobs.claim(id, "alive") and not jobs.report(first, progress=9) and not jobs.end(first, COMPLETED)
    assert jobs.end(second, COMPLETED) and not jobs.end(first, COMPLETED) and api.video(id)["attempts"] == 2


def test_a_job_that_has_lost_a_worker_runs_alone(start, monkeypatch):
    """Otherwise one that kills its worker would take the video that is being encoded along, each time."""
    api, order, store, make = start(worker=False), [], Attempt.store, Attempt.make
    ids = [api.submit(seed=seed) for seed in range(3)]
    api.service.jobs.claim(ids[1], "lost")

    def slow_store(self, stream):
        time.sleep(0.3)
        store(self, stream)
        order.append(f"stored {self.job.settings['seed']}")

    def noted_make(self, *arguments, **keywords):
        order.append(f"made {self.job.settings['seed']}")
        make(self, *arguments, **keywords)

    monkeypatch.setattr(Attempt, "store", slow_store)
    monkeypatch.setattr(Attempt, "make", noted_make)
    start()
    until(lambda: len(order) == 6)
    assert order == [f"{what} {seed}" for seed in range(3) for what in ("made", "stored")]


def test_a_video_is_encoded_while_the_next_is_made(start, monkeypatch):
    api, store, go_on = start(), Attempt.store, threading.Event()
    monkeypatch.setattr(Attempt, "store", lambda self, stream: go_on.wait(60) and store(self, stream))
    ids = api.submit(), api.submit()
    until(lambda: all(api.video(id)["stage"] == "encode" for id in ids), 50)
    go_on.set()
    assert all(api.wait(id)["status"] == "completed" for id in ids)


def test_a_url_can_hold_the_files(start, tmp_path):
    api = start(storage=f"memory://{tmp_path.name}")
    first = api.wait(api.submit())["id"]
    whole = api.content(longer := api.wait(api.submit(extend=first))["id"])
    assert len(read_video(whole)[0]) == 9 and not list(tmp_path.rglob("video.mp4"))
    assert api.http.get(f"/v1/videos/{longer}/content", headers={"Range": "bytes=-9"}).content == whole[-9:]
    assert api.http.get(f"/v1/videos/{longer}/content", headers={"Range": "bytes=999999-"}).status_code == 416
    until(lambda: not any(api.service.scratch.iterdir()))
    with pytest.raises(VcoreError, match="Give the same --storage"):
        Jobs(api.service.settings.model_copy(update={"storage": None}))


def test_a_data_folder_has_one_server_and_a_version(start, tmp_path):
    settings = start(worker=False).service.settings
    with pytest.raises(VcoreError, match="another server"), serving(Service(settings)):
        pass
    with sqlite3.connect(settings.data / "jobs.sqlite") as db:
        db.execute("UPDATE vcore_about SET version = 2")
    with pytest.raises(VcoreError, match="version 2"):
        Jobs(Settings(data=settings.data))


def test_a_real_model_makes_what_generate_does_with_the_operators_loras_only(start, model, tiny, tmp_path):
    (tmp_path / "loras/styles").mkdir(parents=True)
    for file in ("loras/styles/ink.safetensors", "outside.safetensors"):
        inputs.lora(tmp_path / file, tiny())
    small = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
    api = start([f"wan={tiny()}", model], values=small, loras=tmp_path / "loras")
    listed = api.http.get("/v1/models")
    assert listed.json()["data"][0]["loras"] == ["styles/ink"] and str(tmp_path.parent) not in listed.text
    for name in ("../outside", str(tmp_path / "outside.safetensors"), "styles/ink:much", {"file": "styles/ink"}):
        response = api.http.post("/v1/videos", json={"prompt": "a fox", "lora": name})
        assert response.json()["error"]["param"] == "lora" and "loras/" not in response.text
    pipe = vcore.load(tiny(), device="cpu")
    for lora, own in (("styles/ink:0.5", (tmp_path / "loras/styles/ink.safetensors", 0.5)), (None, None)):
        id = api.submit(prompt="a fox", seed=3, lora=lora)
        assert api.wait(api.submit(model="swatch", seconds=1))["seconds"] == "1.12"
        file = pipe.generate("a fox", seed=3, lora=own, **small).save(tmp_path / "own.mp4", overwrite=True)
        served = api.content(api.wait(id)["id"])
        assert np.array_equal(read_video(served)[0], read_video(file.read_bytes())[0])
        assert str(tmp_path.parent).encode() not in served


def test_the_manuals_client_works_and_a_tiny_decoder_draws_previews(start, tmp_path, monkeypatch):
    from vcore_demo import DECODER

    monkeypatch.chdir(tmp_path)
    api = start(["demo"], values={"num_inference_steps": 1, "num_frames": 1}, preview_decoder=DECODER)
    [code] = [x.code for x in snippets(ROOT / "docs/serving.md") if x.language == "python"]
    exec(code, names := {})
    names["make"](f"{api.url}/v1")
    assert read_video((tmp_path / "ball.mp4").read_bytes())[0].shape == (1, 128, 192, 3)
    id = api.submit(num_inference_steps=1000)
    preview = until(
        lambda: api.http.get(f"/v1/videos/{id}/content?variant=preview").is_success and api.service.jobs.preview(id)
    )
    api.openai.videos.delete(id)
    assert Image.open(io.BytesIO(preview)).size == (192, 128)


def test_previews_find_the_files_that_the_model_does(start, tmp_path):
    from vcore_demo import DECODER

    (tmp_path / "models/vae_approx").mkdir(parents=True)
    shutil.copy(DECODER, tmp_path / "models/vae_approx/tiny.safetensors")
    api = start(["demo"], values={"models_dir": str(tmp_path / "models"), "decoder": "tiny", "num_frames": 1})
    id = api.submit(num_inference_steps=1000)
    preview = until(lambda: api.service.jobs.preview(id))
    api.openai.videos.delete(id)
    assert Image.open(io.BytesIO(preview)).size == (192, 128)
