"""From sound to audio latents, by way of a log-mel spectrogram. Only training needs this."""

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.decoding import exact_convolutions
from vcore.media.sound import Sound

# The spectrogram's settings are not in the checkpoint. Source: the AudioProcessor of Lightricks' `ltx-core`.
_WINDOW, _FLOOR = 1024, 1e-5


def log_mel(samples: Tensor, rate: int, hop: int, bins: int) -> Tensor:
    """[channels, samples] to [channels, moments, bins]: magnitudes, on Slaney's scale and with his normalisation."""
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(_WINDOW // 2 + 1, bins, 0, rate / 2, rate, norm="slaney", mel_scale="slaney")
    # Reflecting needs more than half a window, which a still's moment of sound may not be.
    edges = "reflect" if samples.shape[1] > _WINDOW // 2 else "constant"
    window = torch.hann_window(_WINDOW, device=samples.device)
    spectrum = torch.stft(samples, _WINDOW, hop, window=window, pad_mode=edges, return_complex=True)
    return (spectrum.abs().mT @ samples.new_tensor(filters)).clamp_min(_FLOOR).log()


class AudioEncoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        from diffusers import AutoencoderKLLTX2Audio

        super().__init__()
        self.vae = build_from(checkpoint, "audio_vae", AutoencoderKLLTX2Audio.from_config)
        self.vae.decoder = None

    def forward(self, sound: Sound) -> Tensor:
        """Normalised [channels, length, bins]."""
        config, mean, deviation = self.vae.config, self.vae.latents_mean, self.vae.latents_std
        samples = mean.new_tensor(sound.at_rate(config.sample_rate).samples).expand(2, -1)
        spectrogram = log_mel(samples, config.sample_rate, config.mel_hop_length, config.mel_bins)
        with exact_convolutions():
            latents = self.vae.encode(spectrogram[None]).latent_dist.mode()[0]
        return (latents - mean.view(len(latents), 1, -1)) / deviation.view(len(latents), 1, -1)
