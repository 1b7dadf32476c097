# Sparse distillation as for FastWan: three steps with VSA. The settings are FastVideo's, whose guidance of 3.5 is 4.5
# here, where 1 means the conditional prediction.
#   vcore prepare prompts.txt -m Wan-AI/Wan2.1-T2V-1.3B-Diffusers -o data/wan-prompts
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
method: dmd2
method_options: {timesteps: [1000, 757, 522], shift: 8, guidance_scale: 4.5, student_interval: 5}
attention: vsa
attention_options: {sparsity: 0.8}
data: data/wan-prompts
output: outputs/fastwan-1.3b
steps: 4000
batch_size: 8
micro_batch_size: 1
height: 448
width: 832
num_frames: 61
optimizer: {lr: 2e-6, betas: [0, 0.999]}
roles:
  critic:
    optimizer: {lr: 8e-6}
ema: {decay: 0.98}
