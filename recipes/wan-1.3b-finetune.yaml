# The settings are those of FastVideo's examples.
#   vcore prepare CLIPS -m Wan-AI/Wan2.1-T2V-1.3B-Diffusers -o data/wan
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
method: finetune
data: data/wan
output: outputs/wan-1.3b-finetune
steps: 4000
batch_size: 8
micro_batch_size: 1
caption_dropout: 0.1
optimizer: {lr: 1e-5, warmup_steps: 50}
