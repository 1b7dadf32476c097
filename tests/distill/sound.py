"""Tiny models with sound, and data for them."""

import numpy as np

from tests.helpers import as_flags
from tests.ltx2 import tiny as ltx2
from tests.minimax import tiny as minimax
from tests.train.sets import noise
from vcore.cli import main
from vcore.media.sound import Sound
from vcore.media.write import write_video

SIZES = {"h3": {"height": 32, "width": 64, "num_frames": 22}, "ltx2": {"height": 32, "width": 64, "num_frames": 9}}
CAPTION = "a red ball"


def write_clip(path, frames, sound=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    size = dict(zip(("num_frames", "height", "width"), frames.shape, strict=False))
    write_video(path, [frames], size | {"fps": 24}, outputs={"sound": sound} if sound else {})
    path.with_suffix(".txt").write_text(CAPTION)


def tone(seconds, rate=8000):
    return Sound(np.sin(np.arange(round(seconds * rate), dtype=np.float32) / 9)[None] / 2, rate)


def prepared(family, folder):
    model, size = folder / "model", SIZES[family]
    if family == "h3":
        minimax.save_pipeline(model, **minimax.SMALL_VOCODER)
    else:
        ltx2.save_pipeline(model, distilled=False)
    for number, sound in enumerate((tone(1), None)):
        write_clip(folder / f"clips/{number}.mp4", noise(size["num_frames"], 32, 64, number), sound)
    flags = as_flags(size | {"device": "cpu"})
    main(["prepare", str(folder / "clips"), "-m", str(model), "-o", str(folder / "set"), *flags])
    return model, folder / "set"
