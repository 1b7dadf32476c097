from tests.helpers import error
from tests.tasks.media import frames


def test_a_low_strength_stays_near_the_source(pipe):
    clip = frames(22, 32, 32)
    latents = pipe.denoise("a", video=clip, sigmas=[1, 0.5, 0.001], strength=0.34)
    assert error(latents["video"], pipe.encode(clip)) < 0.02
