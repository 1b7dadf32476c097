# The toy's denoiser. `python recipes/matdiff/toy.py all outputs/toy` runs this among its steps.
model: outputs/toy/with-blank
method: finetune
method_options: {density: logit_normal, uniform_share: 0.2}
data: outputs/toy/set
output: outputs/toy/with
steps: 2000
dtype: float32
batch_size: 3
caption_dropout: 0.1
optimizer: {lr: 3e-3, betas: [0.9, 0.99], warmup_steps: 50, schedule: cosine}
activation_checkpointing: none
