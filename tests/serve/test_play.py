import io
import json
import re
import threading
from contextlib import suppress
from multiprocessing import Pipe

import numpy as np
import pytest
from PIL import Image
from websockets import ConnectionClosed
from websockets.sync.client import connect

import vcore
from benchmarks.servers import read_video
from tests.helpers import picture
from tests.wan.games import CONFIG, SIZE, save_game
from vcore.parallel.groups import ALONE
from vcore_serve import game
from vcore_serve.game import Pace

VALUES = {**SIZE, "timesteps": [1000], "fps": 50}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_game(tmp_path_factory.mktemp("game"), CONFIG | {"num_frames_per_block": 1})
    picture().save(folder / "start.png")
    return folder


def jpeg(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()


def test_a_block_starts_as_late_as_leaves_no_frame_late():
    pace = Pace(10)
    pace.add(0, [5, 5.1, 5.2], remembered=False)
    # Its second frame is the one that takes longest for its place.
    pace.add(5.2, [5.21, 5.35, 5.36])
    assert pace.next_start == pytest.approx(5.6 - 0.05 - 0.03)
    pace.add(5.52, [6.0])
    assert pace.next_start < 6.0


def test_a_game_is_played_and_its_actions_replay_it(start, folder, model):
    api = start([f"game={folder}", model], values={"fps": 50, **SIZE})
    url, frames, notes = api.url.replace("http", "ws") + "/v1/play", [], {}

    def refusal(**first):
        with connect(url, proxy=None) as other:
            other.send(json.dumps(first))
            return json.loads(other.recv(60)[1:])["error"]

    assert "is not a game" in refusal(model=model.name) and "seed" in refusal(seed="x")
    picture(50, 50).save(image := io.BytesIO(), "PNG")
    with connect(url, proxy=None) as socket:
        socket.send(json.dumps({"seed": 7, "has_image": True}))
        socket.send(image.getvalue())
        while "end" not in notes:
            kind, data = (message := socket.recv(60))[:1], message[1:]
            if kind == b"A":
                actions = np.load(io.BytesIO(data))
            elif kind == b"J":
                notes |= {name: value for name, value in json.loads(data).items() if value is not None}
            else:
                frames.append(data)
                if len(frames) == 1:
                    assert "someone else" in refusal()
                    socket.send(json.dumps({"keys": ["left"], "mouse": [0, 4], "at": 12.5}))
                with suppress(ConnectionClosed):
                    socket.send(json.dumps({"shown": len(frames), "stop": "at" in notes}))
    assert notes["game"]["keys"]["left"][0] == "a" and (notes["at"], notes["end"]) == (12.5, "stopped")
    assert actions[0].tolist() == [0] * 6 and actions[-1, 2] == 1 and actions[:, 5].max() > 0
    settings = {"image": image.getvalue(), "actions": actions, "seed": 7, "noise": "block", **SIZE}
    assert list(map(jpeg, vcore.load(folder, device="cpu").generate(**settings).frames)) == frames


def test_a_page_that_shows_nothing_gets_few_frames_and_then_loses_the_worker(folder, monkeypatch):
    monkeypatch.setattr(game, "PATIENCE", 0.2)
    (ours, theirs), pipe = Pipe(), vcore.load(folder, device="cpu")
    ours.send_bytes(json.dumps(VALUES | {"fps": 16}).encode()), ours.send_bytes(b"")
    (worker := threading.Thread(target=game.session, args=(pipe, theirs, ALONE))).start()
    messages = [b""]
    while b'"end"' not in messages[-1] and ours.poll(60):
        messages.append(ours.recv_bytes())
    worker.join()
    assert b"stopped showing" in messages[-1] and sum(message[:1] == b"F" for message in messages) == 13


def test_the_page_shows_the_keys_and_saves_the_game(start, folder, page):
    from playwright.sync_api import expect

    api = start([folder], values=VALUES | {"num_frames": 1})
    page.goto(api.url)
    page.get_by_role("link", name="Play").click()
    expect(page.get_by_role("status").first).to_have_text("Ready")
    page.get_by_role("button", name="Play").click()
    expect(page.locator("#rate")).to_have_text(re.compile(r"\d"))
    page.keyboard.down("d")
    expect(page.locator("#keys .held")).to_have_text("dright")
    expect(page.locator("#delay")).to_have_text(re.compile(r"\d"))
    page.keyboard.press("Escape")
    expect(page.locator("#keys .held")).to_have_count(0)
    page.get_by_role("button", name="End the game").press("Enter")
    expect(page.locator("#state")).to_have_text(re.compile(r"Its seed was \d+"))
    page.get_by_role("button", name="Save as a video").press("Enter")
    expect(page.locator("#state")).to_contain_text("Saved")
    video = api.wait(api.json("/v1/videos")["data"][0]["id"])
    actions = np.load(io.BytesIO(api.read(f"/v1/videos/{video['id']}/inputs/{video['inputs']['actions']}")))
    frames, settings = read_video(api.content(video["id"]))
    assert actions[:, 3].any() and len(frames) == len(actions) and settings["noise"] == "block"
