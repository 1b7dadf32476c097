# The denoiser, after vae.yaml. It has not been tuned on the published weights. For a LoRA, add lora.rank=32.
#   vcore prepare assets/ -m outputs/matvae/export -o data/matdiff
model: outputs/matvae/export
method: finetune
method_options: {density: logit_normal, uniform_share: 0.1}
data: data/matdiff
output: outputs/matdiff
steps: 20000
batch_size: 8
micro_batch_size: 1
caption_dropout: 0.05
image_dropout: 0.05
joint_dropout: 0.05
optimizer: {lr: 1e-6, lr_per: frame, warmup_steps: 200}
ema: {decay: 0.999}
compile: false
check_latents: 4
