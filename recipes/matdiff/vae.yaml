# MatVAE for Stable Diffusion 3 or 3.5. It has not been tuned on the published weights.
#   vcore matdiff init stabilityai/stable-diffusion-3.5-medium -o outputs/matdiff-blank
#   vcore prepare assets/ -m outputs/matdiff-blank -o data/matvae
model: outputs/matdiff-blank
method: matvae
data: data/matvae
output: outputs/matvae
steps: 20000
batch_size: 8
micro_batch_size: 4
optimizer: {lr: 3e-5, warmup_steps: 200}
compile: false
export_dtype: float32
