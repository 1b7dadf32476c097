"""diffusers' VAEs, vocoder and latent upsampler, as parts."""
