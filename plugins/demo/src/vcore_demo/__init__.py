"""A small trained Wan-format checkpoint, registered as `demo`. See `scenes` for its data and `judge` for its judge."""

from pathlib import Path

from vcore.plugins import Component, NamedCheckpoint, hookimpl
from vcore_demo.words import COLOURS, MOTIONS, PLACES, SHAPES

__all__ = ["DECODER", "FOLDER"]

VCORE_API = 1

FOLDER = Path(__file__).with_name("checkpoint")
DECODER = Path(__file__).with_name("taedemo.safetensors")
"""A tiny decoder for its latents, which `vcore-enhance` runs. `recipes/demo_taehv.py` trains it."""
CHECKPOINT = NamedCheckpoint(
    FOLDER,
    f"""This is the demo model, a toy that knows only "a COLOUR SHAPE MOTION PLACE":
  COLOUR  {", ".join(COLOURS)}
  SHAPE   {", ".join(SHAPES)}
  MOTION  {", ".join(phrases[0] for phrases in MOTIONS.values())}
  PLACE   {", ".join(phrases[0] for phrases in PLACES.values())}
For a real model, add for example: -m Wan-AI/Wan2.1-T2V-1.3B-Diffusers""",
)
GAME = NamedCheckpoint(
    Path(__file__).with_name("game_checkpoint"),
    """This is the toy game. Its keys are up, down, left and right, and it knows only the demo's objects and places.
For a real one, give for example: -m FastVideo/Matrix-Game-2.0-Base-Distilled-Diffusers""",
)


@hookimpl
def vcore_checkpoints() -> list[Component]:
    return [
        Component("demo", "vcore_demo:CHECKPOINT", "An embedded 11 MB model of coloured shapes in motion"),
        Component("game", "vcore_demo:GAME", "An embedded toy game, in which keys fly one of those shapes"),
    ]


@hookimpl
def vcore_layouts() -> list[Component]:
    return [Component("game", "vcore_demo.layout:find", "The toy game, which shares the demo's VAE")]


@hookimpl
def vcore_commands() -> list[Component]:
    return [Component("demo", "vcore_demo.command:demo", "Make clips and prompts to train the demo model on")]
