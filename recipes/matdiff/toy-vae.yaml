# The toy's MatVAE. `python recipes/matdiff/toy.py all outputs/toy` runs this among its steps.
model: outputs/toy/blank
method: matvae
method_options: {kl_weight: 1e-6, crop: 0.5, locality_weight: 0.1}
data: outputs/toy/vae-set
output: outputs/toy/vae
steps: 800
dtype: float32
batch_size: 6
optimizer: {lr: 2e-3, betas: [0.9, 0.99], warmup_steps: 20, schedule: cosine}
activation_checkpointing: none
