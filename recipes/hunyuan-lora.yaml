#   vcore prepare CLIPS -m hunyuanvideo-community/HunyuanVideo -o data/hunyuan --height 480 --width 832 --num-frames 61
model: hunyuanvideo-community/HunyuanVideo
method: finetune
data: data/hunyuan
output: outputs/hunyuan-lora
steps: 2000
lora: {rank: 32}
optimizer: {lr: 5e-5, warmup_steps: 50}
