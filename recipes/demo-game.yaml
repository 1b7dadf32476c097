# Trains the toy game from nothing.
#   python recipes/demo_game.py blank outputs/blank-game
#   python recipes/demo_game.py clips data/game-clips
#   vcore prepare data/game-clips -m outputs/blank-game -o data/game --no-buckets
# Afterwards:
#   python recipes/demo_game.py score outputs/demo-game/export
model: outputs/blank-game
method: finetune
# Most frames are nearly clean or nearly noise, as in play, where one comes from noise after finished ones.
method_options: {frames_per_block: 1, density: logit_normal, logit_std: 3, precondition_outputs: true}
data: data/game
output: outputs/demo-game
steps: 3600
dtype: bfloat16
batch_size: 8
optimizer: {lr: 2e-3, betas: [0.9, 0.99], warmup_steps: 50, schedule: cosine}
activation_checkpointing: none
export_dtype: float32
