# Distils the demo model into three steps of sparse attention. The teacher and the critic stay dense.
extends: demo-dmd2-1step.yaml
method_options: {timesteps: [1000, 757, 522]}
attention: vsa
attention_options: {sparsity: 0.8}
output: outputs/demo-dmd2-vsa
steps: 600
