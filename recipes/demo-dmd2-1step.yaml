# Distils the demo model's 20 guided steps into one.
#   vcore demo prompts > prompts.txt
#   vcore prepare prompts.txt -m demo -o data/prompts
model: demo
method: dmd2
# An object's position is settled at very high noise, so samples keep their variety only if they are scored there.
method_options: {timesteps: [1000], student_interval: 2, shift: 10, max_ratio: 0.995}
data: data/prompts
output: outputs/demo-dmd2-1step
steps: 1000
batch_size: 16
optimizer: {lr: 1e-4, betas: [0, 0.99], schedule: cosine, final_lr_ratio: 0.1, warmup_steps: 20}
roles:
  critic:
    optimizer: {lr: 3e-4}
ema: {decay: 0.98, start: 200}
activation_checkpointing: none
validation:
  prompts: [a red ball bouncing in the snow]
