# Adapts the dense model to sparse attention, which reaches 0.9 at step 900.
extends: wan-1.3b-finetune.yaml
output: outputs/wan-1.3b-vsa
attention: vsa
attention_options: {sparsity: 0.9}
sparsity_schedule: {rate: 0.03, interval: 30}
