"""Source clips for the tests of every family."""

import numpy as np
from PIL import Image

from vcore.media.sound import Sound
from vcore.media.write import write_video


def frames(count=9, height=32, width=48, seed=0):
    """Smooth colours that drift, so that a codec keeps them and no two frames are alike."""
    corners = np.random.default_rng(seed).integers(60, 196, (2, 3, 4, 3), np.uint8)
    first, last = (np.array(Image.fromarray(x).resize((width, height), Image.BILINEAR), float) for x in corners)
    return np.stack([first + (last - first) * time for time in np.linspace(0, 1, count)]).round().astype(np.uint8)


def images(clip):
    return list(map(Image.fromarray, clip))


def click(seconds, at, rate=16000):
    """Silence, but for a short tone."""
    time = np.arange(round(seconds * rate)) / rate
    return Sound((0.8 * np.sin(2000 * time) * (abs(time - at) < 0.01))[None].astype(np.float32), rate)


def time_of_click(sound):
    power = sound.samples[0].astype(float) ** 2
    return float((power * np.arange(len(power))).sum() / power.sum() / sound.rate)


def saved(path, clip, fps=16, sound=None):
    return write_video(path, [clip], {"fps": fps, "num_frames": len(clip)}, outputs={"sound": sound} if sound else {})
