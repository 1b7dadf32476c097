import numpy as np
import pytest

import vcore
from benchmarks.servers import read_video, server, until


@pytest.mark.gpu
def test_a_worker_on_a_gpu_previews_cancels_and_then_makes_what_generate_does(tmp_path):
    settings = {"prompt": "a red ball bouncing in the snow", "seed": 0, "num_inference_steps": 4, "num_frames": 5}
    with server("--data", tmp_path, "--set", "kernels=torch") as (_, api):
        endless, id = api.submit(num_inference_steps=1000, num_frames=129), api.submit(**settings)
        until(lambda: api.video(endless)["seconds_left"])
        assert api.read(f"/v1/videos/{endless}/content?variant=preview")[8:12] == b"WEBP"
        api.read(f"/v1/videos/{endless}", method="DELETE")
        frames, recorded = read_video(api.content(api.wait(id)["id"]))
    own = vcore.load("demo", kernels="torch").generate(**settings)
    assert recorded["device"] == own.settings["device"] and np.abs(frames.astype(int) - own.frames).mean() < 3
