# Distils both of Wan2.2's experts into two steps each, as LoRAs. Student, critic and teacher share the frozen experts.
#   vcore prepare prompts.txt -m Wan-AI/Wan2.2-T2V-A14B-Diffusers -o data/wan-prompts
extends: wan-14b-dmd2-lora.yaml
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
output: outputs/wan-a14b-dmd2
