# FastH3's sparse distillation of MiniMax-H3 into four Euler steps, with FastVideo's settings. It ran on 64 GPUs.
#   vcore prepare clips/ -m MiniMaxAI/MiniMax-H3 -o data/h3
# `data` may list several sets, FastVideo's t2va rows among them. Batches hold clips of one shape.
# Without clips, prepare prompts and set method_options.rollout=simulate.
model: MiniMaxAI/MiniMax-H3
method: dmd2
method_options:
  timesteps: [999, 749, 500, 250]
  warp: true
  rollout: data_latent
  guidance_scale: 1
  # The flow shifts over 2.4: 5 for the video, and so 1.25 for the sound.
  score_shift: 5
  score_levels: continuous
  min_ratio: 0.001
  max_ratio: 0.999
  critic_loss: x0
  student_interval: 5
attention: vsa
attention_options: {sparsity: 0.9}
data: data/h3
output: outputs/fasth3
steps: 4000
# On 64 GPUs, 32 pairs each take a sample, twice over.
batch_size: 64
micro_batch_size: 1
sp_size: 2
optimizer: {lr: 2e-6, betas: [0.9, 0.999], weight_decay: 0.01, clip: 1}
activation_checkpointing: full
checkpoints: {every: 100, keep: 3}
validation:
  prompts: A red ball bounces across a wooden floor, and each bounce thuds.
  every: 100
  at_start: true
  keep_exports: true
export_dtype: bfloat16
