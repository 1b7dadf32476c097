# Weights, gradients and Adam's moments take 230 GB, so this needs several GPUs: vcore train CONFIG --num-gpus 8
extends: wan-1.3b-finetune.yaml
model: Wan-AI/Wan2.1-T2V-14B-Diffusers
output: outputs/wan-14b-finetune
optimizer: {lr: 5e-6}
