"""The API, through OpenAI's client wherever that has the call."""

import base64
import io
import json

import numpy as np
import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import read_video, until
from benchmarks.swatch import colour_of
from vcore_serve.errors import Refusal, without_paths
from vcore_serve.intake import from_form

ENDLESS = {"num_inference_steps": 1000, "pause": 1}


def png(colour, size=(48, 32)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def frames_of(served, video):
    assert served.openai.videos.poll(video.id).status == "completed"
    return read_video(served.openai.videos.download_content(video.id).read())[0].astype(int)


def events_of(lines):
    for line in lines:
        if line.startswith("event: "):
            yield line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))


def test_a_video_is_created_polled_downloaded_and_deleted(served):
    videos = served.openai.videos
    assert [model.id for model in served.openai.models.list()] == ["swatch"]
    video = videos.create_and_poll(prompt="é\0 <b>", model="swatch", size="64x32", seconds="1", extra_body={"seed": 77})
    assert (video.status, video.progress, video.size, video.seconds) == ("completed", 100, "64x32", "1.12")
    assert (video.prompt, video.expires_at, video.error) == ("é\0 <b>", None, None)
    frames, recorded = read_video(videos.download_content(video.id).read())
    assert frames.shape == (9, 32, 64, 3) and np.abs(frames - np.array(colour_of(77))).max() < 4
    assert (recorded["seed"], recorded["model"]) == (77, "swatch")
    thumbnail = Image.open(io.BytesIO(videos.download_content(video.id, variant="thumbnail").read()))
    assert np.abs(np.asarray(thumbnail) - np.array(colour_of(77))).max() < 6
    assert videos.delete(video.id).deleted
    assert not (served.service.jobs.storage.local / video.id).exists()
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(video.id)


def test_a_random_seed_is_fixed_when_the_job_is_accepted(served):
    video = served.openai.videos.create(prompt="a swatch")
    assert np.abs(frames_of(served, video) - colour_of(video.settings["seed"])).max() < 4


def test_a_picture_is_uploaded_and_kept(served):
    picture = png((200, 40, 90), (32, 96))
    video = served.openai.videos.create(prompt="a swatch", input_reference=("../../me.PNG", picture))
    assert np.abs(frames_of(served, video) - (200, 40, 90)).max() < 4
    assert (video.size, video.inputs) == ("16x64", {"image": "image-1.png"})
    kept = served.http.get(f"/v1/videos/{video.id}/inputs/image-1.png")
    assert (kept.content, kept.headers["content-type"]) == (picture, "application/octet-stream")


def test_a_strangers_model_is_served_with_its_own_settings_and_inputs(served):
    body = served.json("/openapi.json")["paths"]["/v1/videos"]["post"]["requestBody"]["content"]
    fields = body["multipart/form-data"]["schema"]["properties"]
    assert fields["pause"]["maximum"] == 1 and "binary" in json.dumps(fields["paints"]) and "palette" not in fields
    files = [("paints", png("red")), ("paints", png("blue"))]
    id = served.http.post("/v1/videos", data={"prompt": "a swatch", "pause": "0.01"}, files=files).json()["id"]
    assert served.wait(id)["settings"]["pause"] == 0.01
    assert np.abs(read_video(served.content(id))[0] - np.array([0, 0, 255])).max() < 4


def test_json_takes_data_urls(served):
    url = f"data:image/png;base64,{base64.b64encode(png('lime')).decode()}"
    video = served.openai.videos.retrieve(served.submit(input_reference={"image_url": url}, seed=2**64 - 1))
    assert np.abs(frames_of(served, video) - (0, 255, 0)).max() < 4


def test_a_video_is_extended(served):
    first = served.openai.videos.create_and_poll(prompt="a swatch")
    uploaded = served.openai.videos.extend(prompt="more", seconds="1", video=served.content(first.id))
    by_id = served.openai.videos.create(prompt="more", seconds="1", extra_body={"extend": {"id": first.id}})
    served.openai.videos.delete(first.id)
    for longer in (uploaded, by_id):
        assert len(frames_of(served, longer)) == 5 + 8 == round(float(longer.seconds) * 8)


def test_pages_go_on_past_a_deleted_cursor(served):
    videos = served.openai.videos
    ids = [videos.create(prompt=f"{number}").id for number in range(5)]
    assert [video.id for video in videos.list(limit=2)][:5] == ids[::-1]
    videos.delete(ids[1])
    page = videos.list(after=ids[1], limit=2, order="asc")
    assert ([video.id for video in page.data], page.has_more) == (ids[2:4], True)


def test_a_player_can_seek(served):
    whole = served.content(id := served.wait(served.submit())["id"])
    part = served.http.get(f"/v1/videos/{id}/content", headers={"Range": "bytes=100-199"})
    assert (part.status_code, part.content, part.headers["content-type"]) == (206, whole[100:200], "video/mp4")


def test_deleting_stops_a_running_job_and_skips_a_waiting_one(served):
    running, waiting, last = served.submit(**ENDLESS), served.submit(**ENDLESS), served.submit()
    served.wait(running, ("in_progress",))
    with pytest.raises(openai.ConflictError):
        served.openai.videos.download_content(running)
    assert served.video(waiting)["status"] == "queued"
    for id in (waiting, running):
        served.openai.videos.delete(id)
    assert served.wait(last)["status"] == "completed"


def test_progress_and_previews_come_as_events(served):
    for seed in (0, 511, 7, 56, 448):  # The previews' colours are learnt from these.
        served.submit(seed=seed)
    id, seen = served.submit(seed=63, num_inference_steps=100, pause=0.5), {}
    with served.http.stream("GET", f"/v1/videos/{id}/events", timeout=60) as response:
        for name, data in events_of(response.iter_lines()):
            seen[name] = data
            if name == "preview" and seen["video"]["seconds_left"] and seen["video"]["progress"]:
                served.http.delete(f"/v1/videos/{id}")
    assert seen["deleted"] == {"id": id} and seen["video"]["stage"] == "denoise" and seen["video"]["seconds_left"] > 10
    preview = Image.open(io.BytesIO(base64.b64decode(seen["preview"]["image_url"].partition(",")[2])))
    assert np.abs(np.asarray(preview.convert("RGB")) - np.array(colour_of(63))).max() < 30


def test_a_finished_jobs_events_end(served):
    text = served.http.get(f"/v1/videos/{served.submit()}/events", timeout=60).text
    assert [*events_of(iter(text.splitlines()))][-1][1]["status"] == "completed"


@pytest.mark.parametrize(
    ("mishap", "code"), [("error", "generation_failed"), ("bug", "internal_error"), ("memory", "out_of_memory")]
)
def test_a_job_that_fails_harms_no_other_and_shows_no_path(served, mishap, code):
    ids = served.submit(), served.submit(mishap=mishap), served.submit()
    before, failed, after = map(served.openai.videos.poll, ids)
    assert (before.status, failed.status, failed.error.code, after.status) == ("completed", "failed", code, "completed")
    assert "/" not in failed.error.message and failed.attempts == 1


@pytest.mark.parametrize(
    ("given", "param", "words"),
    [
        ({"size": "50x32"}, "size", "the nearest: 48 or 64"),
        ({"size": "wide"}, "size", "WIDTHxHEIGHT"),
        ({"size": "48x32", "width": 48}, "size", "not both"),
        ({"size": "65536x65536"}, "size", "--max-pixels"),
        ({"seconds": "86400"}, "seconds", "--max-pixels"),
        ({"num_frames": 20001, "then": ["more"] * 10}, "num_frames", "--max-pixels"),
        ({"seconds": 1, "num_frames": 5}, "seconds", "not both"),
        ({"prompt": " "}, "prompt", "describe the video"),
        ({"prompt": "\ud800"}, "prompt", "not valid text"),
        ({"seed": -1}, "seed", "greater than or equal to 0"),
        ({"pauze": 1}, "pauze", "Did you mean 'pause'?"),
        ({"model": "sora-2"}, "model", "Choose from: swatch"),
        ({"output_path": "out.mp4"}, "output_path", "no such field"),
        ({"palette": "colours.txt"}, "palette", "no such field"),
        ({"sampler_options": {"file": "../x"}}, "sampler_options", "cannot name a file"),
        ({"sampler_options": {"file": "table.json"}}, "sampler_options", "cannot name a file"),
        ({"guidance_scale": [10**400]}, "guidance_scale", "too large"),
        ({"height": 4000 * "9", "width": 4000 * "9"}, "width", "--max-pixels"),
        ({"input_reference": "data:image/png;base64,AAAA"}, "input_reference", "the file 'data.png' is not an image"),
        ({"extend": "video_" + 32 * "0"}, "extend", "there is no video"),
        ({"lora": "any"}, "lora", "none named 'any'"),
    ],
)
def test_a_mistake_names_its_field(served, given, param, words):
    response = served.http.post(
        "/v1/videos", content=json.dumps({"prompt": "a", **given}), headers={"content-type": "application/json"}
    )
    error = response.json()["error"]
    assert response.status_code in (400, 404) and error["param"] == param and words in error["fields"][param]
    assert str(served.service.settings.data) not in response.text


def test_an_input_is_never_a_path_or_an_address(served, tmp_path):
    (tmp_path / "secret.png").write_bytes(png("red"))
    for value in (str(tmp_path / "secret.png"), {"image_url": f"{served.url}/static/icon.svg"}):
        with pytest.raises(openai.BadRequestError, match="opens no path or address"):
            served.openai.videos.create(prompt="a swatch", extra_body={"input_reference": value})
    assert not any(served.service.scratch.iterdir())


def test_health_and_metrics(served):
    served.wait(served.submit(mishap="error"))
    assert served.json("/health") == {"status": "ok", "workers": 1}
    families = text_string_to_metric_families(served.read("/metrics").decode())
    found = {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}
    failed = [video for video in served.openai.videos.list() if video.status == "failed"]
    assert found["vcore_jobs", "failed"] == len(failed) and found["vcore_workers", "swatch"] == 1
    assert found["vcore_request_seconds_count", "create", "200"] >= 1


def echo_size(pipe, connection, world):
    connection.send_bytes(f"{connection.recv_bytes().decode()} {pipe.defaults().width}".encode())
    connection.recv_bytes()


def test_a_pipeline_is_lent_between_jobs(served):
    with served.service.borrow("swatch", f"{__name__}:echo_size") as connection:
        connection.send_bytes(b"width")
        assert connection.recv_bytes() == b"width 48"
        id = served.submit()
        until(lambda: served.service.jobs.tickets("PENDING"))
        assert served.video(id)["status"] == "queued"
    assert served.wait(id)["status"] == "completed"


@pytest.mark.filterwarnings("ignore:Do not use the `random` module")
def test_schemathesis_finds_no_server_error(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schema, id = schemathesis.openapi.from_dict(served.json("/openapi.json")), served.wait(served.submit())["id"]
    operations = [result.ok() for result in schema.get_all_operations() if result.ok().path != "/v1/events"]
    statuses, few = set(), settings(max_examples=5, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    for operation in operations:
        has_inputs = operation.body or operation.query

        @settings(few, max_examples=20 if has_inputs else 3)
        @given(
            st.one_of(
                [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode][
                    : 1 + bool(has_inputs)
                ]
            )
        )
        def check(case):
            if case.path.endswith("/content"):
                case.path_parameters["video_id"] = id
            response = case.call(base_url=served.url)
            assert response.status_code < 500, response.text
            statuses.add(response.status_code)
            if case.method == "POST" and response.status_code == 200:
                served.openai.videos.delete(response.json()["id"])

        check()
    assert {200, 400, 404} <= statuses


@given(st.lists(st.tuples(st.text("ab[]", max_size=8), st.just("x")), max_size=5))
def test_any_form_is_read_whole_or_refused(items):
    try:
        assert json.dumps(from_form(items)).count('"x"') == len(items)
    except Refusal as refusal:
        assert refusal.status == 400


def test_paths_leave_messages():
    message = r"cannot read /srv/my loras/a.safetensors: gone; C:\data\b.png, s3://bucket/c.mp4, 1/2 of org/model"
    assert without_paths(message) == "cannot read a.safetensors: gone; b.png, c.mp4, 1/2 of org/model"
