"""The nodes as installed, against a real server and stand-ins for the three things that they take from ComfyUI."""

import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.servers import read_video
from benchmarks.swatch import colour_of

BLANK = {"prompt": "a swatch", "seed": 0, "width": 0, "height": 0, "seconds": 0, "steps": 0, "model": "", "server": ""}


class Interrupted(Exception):
    pass


class Video:
    def __init__(self, file):
        self.data = file.getvalue()

    def get_components(self):
        frames, settings = read_video(self.data)
        return SimpleNamespace(images=torch.from_numpy(frames) / 255, audio=None, frame_rate=settings["fps"])

    def save_to(self, path):
        Path(path).write_bytes(self.data)


@pytest.fixture
def comfy(cli, served, monkeypatch):
    Path("ComfyUI/custom_nodes").mkdir(parents=True)
    assert [cli("comfyui", "ComfyUI", *flags)[0] for flags in ([], [], ["--overwrite"])] == [0, 1, 0]
    comfy = SimpleNamespace(updates=[], interrupts=False, folder=Path("ComfyUI/custom_nodes/vcore").absolute())

    def interrupt():
        if comfy.interrupts and any(preview for *_, preview in comfy.updates):
            raise Interrupted

    bar = SimpleNamespace(update_absolute=lambda *update: comfy.updates.append(update))
    spec = importlib.util.spec_from_file_location("installed_nodes", comfy.folder / "__init__.py")
    for name, module in {
        "comfy.utils": SimpleNamespace(ProgressBar=lambda total: bar),
        "comfy.model_management": SimpleNamespace(throw_exception_if_processing_interrupted=interrupt),
        "comfy_api.latest": SimpleNamespace(InputImpl=SimpleNamespace(VideoFromFile=Video)),
        spec.name: importlib.util.module_from_spec(spec),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv("VCORE_URL", served.url)
    spec.loader.exec_module(module)
    comfy.nodes = nodes = module.NODE_CLASS_MAPPINGS
    comfy.call = lambda kind, **inputs: getattr(nodes[kind](), nodes[kind].FUNCTION)(**inputs)
    return comfy


def test_the_example_workflow_runs(comfy, served):
    workflow = json.loads(next(comfy.folder.glob("example_workflows/*.json")).read_text())
    values = {}
    for node in workflow["nodes"][:2]:
        kind, widgets = comfy.nodes[node["type"]], [x for x in node["widgets_values"] if x != "randomize"]
        assert [x["name"] for x in node["inputs"]] == list(kind.INPUT_TYPES()["optional"])
        inputs = dict(zip(kind.INPUT_TYPES()["required"], widgets, strict=True))
        inputs |= {x["name"]: values[x["link"]] for x in node["inputs"] if x["link"]}
        outputs = comfy.call(node["type"], **inputs)
        assert tuple(x["type"] for x in node["outputs"]) == kind.RETURN_TYPES and len(outputs) == len(kind.RETURN_TYPES)
        values |= dict.fromkeys(node["outputs"][0]["links"], outputs[0])
    assert read_video(values[2].data)[1]["guidance_scale"] == 2 and comfy.updates[-1][:2] == (100, 100)
    assert (255 * outputs[1] - torch.tensor(colour_of(0))).abs().max() < 4


def test_images_videos_and_sounds_go_to_the_server(comfy, served):
    red = torch.tensor([1.0, 0, 0]).expand(1, 32, 48, 3)
    [more] = comfy.call("VcoreInput", name="tune", audio={"waveform": torch.zeros(1, 2, 4000), "sample_rate": 8000})
    video, images, _, fps = comfy.call("VcoreGenerate", **BLANK | {"seconds": 1}, image=red, more=more)
    assert (images.shape, fps) == ((9, 32, 48, 3), 8) and (images - red).abs().max() < 0.02
    assert served.json("/v1/videos")["data"][0]["inputs"].keys() == {"tune", "image"}
    assert len(comfy.call("VcoreGenerate", **BLANK, extend=video)[1]) == 13


def test_an_interruption_stops_the_job_and_errors_are_told(comfy, served):
    comfy.interrupts = True
    with pytest.raises(Interrupted):
        comfy.call("VcoreGenerate", **BLANK | {"prompt": "stop me", "steps": 500}, more=(("pause", "0.1"),))
    assert "stop me" not in served.read("/v1/videos").decode()
    comfy.interrupts = False
    for more, words in (((("mishap", "memory"),), "out of memory"), ((("flow_shift", "-1"),), "flow_shift")):
        with pytest.raises(Exception, match=words):
            comfy.call("VcoreGenerate", **BLANK, more=more)


def test_the_key_goes_only_to_the_users_own_server(start, monkeypatch):
    from vcore_serve.comfyui.client import Client, ServerError

    url = start(worker=False, api_key="correct-horse").url
    monkeypatch.setenv("VCORE_API_KEY", "correct-horse")
    with pytest.raises(ServerError, match="VCORE_URL"):
        Client(url).json("videos")
    monkeypatch.setenv("VCORE_URL", url)
    assert Client(f"{url}/v1/").json("videos")["data"] == []
