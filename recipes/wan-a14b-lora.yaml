# A LoRA for each of Wan2.2's experts, in one run. It takes the 1.3B model's sets, since they share their encoders.
# Add expert=1 or expert=2 to train one, which halves the weights that the card or the host must hold.
extends: wan-1.3b-lora.yaml
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
output: outputs/wan-a14b-lora
export: lora
held_out: true
