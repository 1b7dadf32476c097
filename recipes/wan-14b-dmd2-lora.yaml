# Distils Wan2.1 14B into four steps on one 80 GB card. Student and critic are LoRAs on the teacher's frozen weights.
#   vcore prepare prompts.txt -m Wan-AI/Wan2.1-T2V-14B-Diffusers -o data/wan-prompts
model: Wan-AI/Wan2.1-T2V-14B-Diffusers
method: dmd2
method_options: {timesteps: [1000, 750, 500, 250], warp: true, shift: 5}
lora: {rank: 64}
data: data/wan-prompts
output: outputs/wan-14b-dmd2-lora
steps: 4000
height: 480
width: 832
num_frames: 81
optimizer: {lr: 5e-5, betas: [0, 0.999]}
roles:
  critic:
    optimizer: {lr: 1e-4}
