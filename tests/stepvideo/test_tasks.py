from tests.helpers import error
from tests.tasks.media import frames


def test_a_low_strength_stays_near_the_source(pipe, caplog):
    clip = frames(20, 32, 32)
    latents = pipe.denoise("a", video=clip, sigmas=[1, 0.5, 0.001], strength=0.34, guidance_scale=1)
    assert "only the first 17 frames of video" in caplog.text
    assert error(latents, pipe.encode(clip[:17])) < 0.02
