"""The VAE: a streaming decoder and encoder, and their kernels."""
