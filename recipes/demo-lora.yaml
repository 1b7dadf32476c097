# Teaches the demo model a place that it has never seen.
#   vcore demo clips data/moon-clips --place moon
#   vcore prepare data/moon-clips -m demo -o data/moon
model: demo
method: finetune
data: data/moon
output: outputs/demo-lora
steps: 300
batch_size: 2
lora: {rank: 16}
optimizer: {lr: 2e-3, warmup_steps: 20, schedule: cosine}
activation_checkpointing: none
validation:
  prompts: [a red ball bouncing on the moon]
