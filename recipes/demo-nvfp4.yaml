# Trains the demo model for NVFP4, to predict what it did before rounding. The export is the quantised checkpoint.
#   vcore demo clips data/clips
#   vcore prepare data/clips -m demo -o data/demo
model: demo
method: finetune
method_options: {target: teacher}
quantization_aware: nvfp4
data: data/demo
output: outputs/demo-nvfp4
steps: 400
batch_size: 8
# Guidance also needs the prediction for the empty prompt.
caption_dropout: 0.3
optimizer: {lr: 1e-4, weight_decay: 0, schedule: cosine, final_lr_ratio: 0.05, warmup_steps: 20}
activation_checkpointing: none
