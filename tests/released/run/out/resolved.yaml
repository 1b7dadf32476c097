version: 1
model: demo
method: finetune
data:
- set
- fastvideo
output: out
steps: 2
seed: 0
preset: null
model_options: {}
conditioning: {}
expert: null
method_options: {}
attention: null
attention_options: {}
sparsity_schedule: null
lora:
  rank: 1
  alpha: null
  targets:
  - blocks.0.attn1.to_q
roles: {}
height: null
width: null
num_frames: null
batch_size: 1
micro_batch_size: null
caption_dropout: 0.0
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  clip: 1.0
  schedule: constant
  warmup_steps: 0
  final_lr_ratio: 0.0
ema:
  decay: 0.99
  start: 0
device: cpu
dtype: null
sp_size: null
shard_size: null
tp_size: null
compile: null
activation_checkpointing: selective
checkpoints:
  every: 1
  keep: 2
validation: null
preview_every: null
tensorboard: false
wandb_project: null
export_dtype: null
