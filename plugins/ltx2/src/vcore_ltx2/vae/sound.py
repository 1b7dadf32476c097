"""From audio latents to a spectrogram, and from that to sound. Both run in float32, since rounding can be heard."""

from typing import Any

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.decoding import exact_convolutions
from vcore.errors import CheckFailed, Problem
from vcore.media.sound import Sound
from vcore.parts import Part, Weights
from vcore.sampling import latents_field
from vcore.stage import SOUND, Run, Stage, State
from vcore_ltx2 import names
from vcore_ltx2.spec import AUDIO, spec_of


class AudioDecoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        from diffusers import AutoencoderKLLTX2Audio

        super().__init__()
        self.vae = build_from(checkpoint, "audio_vae", AutoencoderKLLTX2Audio.from_config)
        self.vae.encoder = None

    def forward(self, latents: Tensor) -> Tensor:
        """Normalised [1, channels, length, bins] to a mel spectrogram."""
        mean, deviation = (x.view(latents.shape[1], 1, -1) for x in (self.vae.latents_mean, self.vae.latents_std))
        return self.vae.decode(latents * deviation + mean).sample


def _build_vocoder(config: dict[str, Any]) -> Any:
    from diffusers import LTX2Vocoder, LTX2VocoderWithBWE

    kind: Any = LTX2VocoderWithBWE if config.get("_class_name") == "LTX2VocoderWithBWE" else LTX2Vocoder
    return kind.from_config(config)


def _make_resampler(vocoder: Any) -> None:
    """Its filter is the one tensor that the files lack."""
    if old := getattr(vocoder, "resampler", None):
        fresh = type(old)(ratio=old.ratio, window_type="hann", persistent=False)
        vocoder.resampler = fresh.to(next(vocoder.parameters()).device)


def parts(checkpoint: Checkpoint) -> dict[str, Part]:
    vocoder = build_from(checkpoint, "vocoder", _build_vocoder)
    return {
        "audio_decoder": Weights("audio_vae", AudioDecoder(checkpoint), names.DECODER, torch.float32),
        "vocoder": Weights("vocoder", vocoder, dtype=torch.float32, finish=_make_resampler),
    }


class DecodeSound(Stage):
    name = "sound"
    needs = (latents_field(AUDIO),)
    provides = (SOUND,)
    uses = ("audio_decoder", "vocoder")

    def run(self, state: State, run: Run) -> None:
        latents, (_, channels, _, bins) = state[latents_field(AUDIO)], spec_of(run.model).audio_shape(run.request)
        if latents.ndim != 4 or (*latents.shape[:2], latents.shape[3]) != (1, channels, bins) or not latents.numel():
            raise CheckFailed([Problem("audio", f"[1, {channels}, length, {bins}]", str([*latents.shape]), self.name)])
        vocoder = run.part("vocoder")
        with exact_convolutions():
            samples = vocoder(run.part("audio_decoder")(latents))[0]
        state[SOUND] = Sound(samples.clamp(-1, 1).cpu().numpy(), vocoder.config.output_sampling_rate)
