"""The VAE of diffusers, decoding as a stream."""
