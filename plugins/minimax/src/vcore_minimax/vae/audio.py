"""The audio VAE, which is diffusers'. It is mono, so the two sides go through it as a batch."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.decoding import exact_convolutions
from vcore.media.sound import Sound
from vcore.namemap import NameMap
from vcore.parts import Weights
from vcore.sampling import latents_field
from vcore.stage import SOUND, Run, Stage, State
from vcore_minimax.names import STATISTICS
from vcore_minimax.spec import AUDIO, AudioConfig

_ENCODER, _DECODER = ("encoder", "pre_block", "mean_proj", "logs_proj"), ("dec_in_proj", "decoder")


def weights(checkpoint: Checkpoint, config: AudioConfig, encodes: bool) -> Weights:
    """One half of it, in float32."""
    from diffusers import AutoencoderKLMiniMaxH3Audio

    # It uses PyTorch's older weight norm, which a user can do nothing about.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        vae = build_from(
            checkpoint, "audio_vae", lambda _: AutoencoderKLMiniMaxH3Audio.from_config(config.model_dump())
        )
    for name in (unused := _DECODER if encodes else _ENCODER):
        setattr(vae, name, None)
    # ComfyUI's file has the weight norms folded into plain weights.
    if "audio_vae" in checkpoint.single_files and "decoder.conv_pre.weight" in checkpoint.tensors("audio_vae"):
        for layer in vae.modules():
            if hasattr(layer, "weight_g"):
                torch.nn.utils.remove_weight_norm(layer)
    return Weights("audio_vae", vae, NameMap(unused=[*STATISTICS, *(f"{name}.*" for name in unused)]), torch.float32)


def _resampled(sound: Sound, rate: int) -> Sound:
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples, np.float32), "fltp", sound.layout)
    frame.sample_rate, resampler = sound.rate, av.AudioResampler("fltp", sound.layout, rate)
    runs = [run.to_ndarray() for run in (*resampler.resample(frame), *resampler.resample(None))]
    return Sound(np.concatenate(runs or [sound.samples[:, :1]], 1, dtype=np.float32), rate)


def encode(vae: Any, sound: Sound, seconds: float, device: torch.device) -> Tensor:
    """Its first `seconds` as normalised latents, [2, length, channels]."""
    sound = Sound(sound.samples[:, : max(int(seconds * sound.rate), 1)], sound.rate)
    if sound.rate != vae.config.sampling_rate:
        sound = _resampled(sound, vae.config.sampling_rate)
    samples = torch.tensor(sound.samples, dtype=torch.float32, device=device).expand(2, -1)
    with exact_convolutions():
        latents = vae.encode(samples[:, None]).latent_dist.mode().mT
    mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std])
    return (latents - mean) / std


class DecodeSound(Stage):
    name = "sound"
    needs = (latents_field(AUDIO),)
    provides = (SOUND,)
    uses = ("audio_decoder",)

    def run(self, state: State, run: Run) -> None:
        vae, latents = run.part("audio_decoder"), state[latents_field(AUDIO)][0].to(run.runtime.device)
        mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std])
        with exact_convolutions():
            samples = vae.decode((latents * std + mean).mT).sample[:, 0]
        state[SOUND] = Sound(samples.cpu().numpy(), vae.config.sampling_rate)
