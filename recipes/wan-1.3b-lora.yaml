extends: wan-1.3b-finetune.yaml
output: outputs/wan-1.3b-lora
steps: 2000
batch_size: 1
lora: {rank: 32}
optimizer: {lr: 5e-5}
