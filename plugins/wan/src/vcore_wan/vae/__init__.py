"""The VAE: our decoder, and the encoder of diffusers."""
