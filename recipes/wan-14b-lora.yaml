# It takes the 1.3B model's sets, since the two share their VAE and text encoder.
extends: wan-1.3b-lora.yaml
model: Wan-AI/Wan2.1-T2V-14B-Diffusers
output: outputs/wan-14b-lora
