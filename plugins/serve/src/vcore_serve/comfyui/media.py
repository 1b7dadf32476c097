"""ComfyUI's images, videos and sounds as data URLs."""

import base64
import io
import tempfile
import wave
from pathlib import Path
from typing import Any

import torch
from PIL import Image


def _url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image_urls(batch: torch.Tensor) -> list[str]:
    """From [images, height, width, channels] in 0..1."""
    urls = []
    for pixels in batch.float().clamp(0, 1).mul(255).round().byte().numpy(force=True):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        urls.append(_url("image/png", file.getvalue()))
    return urls


def video_url(video: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        video.save_to(str(file := Path(folder, "video.mp4")))
        return _url("video/mp4", file.read_bytes())


def audio_urls(audio: dict[str, Any]) -> list[str]:
    """Its "waveform" is [sounds, channels, samples] in -1..1."""
    urls = []
    for samples in audio["waveform"].float().clamp(-1, 1).mul(32767).round().numpy(force=True):
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((len(samples), 2, audio["sample_rate"], 0, "NONE", ""))
            sound.writeframes(samples.T.astype("<i2").tobytes())
        urls.append(_url("audio/x-wav", file.getvalue()))
    return urls
