"""The words that the demo model knows."""

COLOURS = {
    "red": (0.92, 0.08, 0.08),
    "yellow": (0.98, 0.88, 0.05),
    "green": (0.05, 0.85, 0.12),
    "cyan": (0.05, 0.88, 0.92),
    "blue": (0.08, 0.16, 0.98),
    "purple": (0.72, 0.08, 0.90),
}
SHAPES = ("ball", "cube", "diamond")
MOTIONS = {
    "left": ("moving left", "moving to the left", "going left", "rolling left"),
    "right": ("moving right", "moving to the right", "going right", "rolling right"),
    "bouncing": ("bouncing", "jumping", "bouncing up and down", "hopping"),
    "closer": ("coming closer", "approaching", "moving toward the camera", "moving closer"),
    "away": ("moving away", "receding", "going away", "moving into the distance"),
}
PLACES = {
    "meadow": ("in a meadow", "on the grass", "in a field"),
    "desert": ("in the desert", "on the sand", "in a desert"),
    "snow": ("in the snow", "on the snow", "in winter"),
    "night": ("at night", "in the dark", "in the night"),
}
# The model has never seen this one, so fine-tuning can show that it learns.
NEW_PLACES = {"moon": ("on the moon",)}
