"""`vcore demo`: training data for the demo model."""

import itertools
import random
from pathlib import Path
from typing import Annotated

import typer

from vcore.commands import flag, group, show
from vcore.errors import VcoreError, suggest
from vcore_demo.words import NEW_PLACES, PLACES

Places = Annotated[
    list[str] | None, flag("--place", help="The four that the model knows, or moon, which is new to it.")
]
Seed = Annotated[int, flag(help="0 if not given.")]


def _places(names: list[str] | None) -> list[str]:
    if unknown := sorted(set(names or ()) - {*PLACES, *NEW_PLACES}):
        raise VcoreError(f"unknown place {unknown[0]!r}. {suggest(unknown[0], PLACES | NEW_PLACES)}")
    return list(dict.fromkeys(names or PLACES))


def clips(
    folder: Annotated[Path, typer.Argument(help="A new folder.", show_default=False)],
    count: Annotated[int, typer.Option(min=1, max=100_000)] = 64,
    place: Places = None,
    seed: Seed = 0,
    device: Annotated[str | None, flag(help="cpu, cuda or cuda:N.")] = None,
) -> None:
    """Ray-trace MP4 clips of different scenes. Each has its caption in a text file."""
    places, rng = _places(place), random.Random(seed)

    from vcore.files import atomic_folder, user_path
    from vcore.media.write import write_video
    from vcore.runtime import Runtime
    from vcore_demo.scenes import FPS, FRAMES, HEIGHT, WIDTH, render, shuffled_scenes

    settings = {"height": HEIGHT, "width": WIDTH, "num_frames": FRAMES, "fps": FPS}
    runtime, scenes = Runtime.choose(device), itertools.cycle(shuffled_scenes(places, seed))
    if (folder := user_path(folder)).is_dir() and any(folder.iterdir()):
        raise VcoreError(f"{folder} already holds files. Choose another name")
    with atomic_folder(folder) as partial:
        for number, scene in enumerate(itertools.islice(scenes, count)):
            write_video(partial / f"{number:05d}.mp4", [render(scene, rng, runtime.device).cpu().numpy()], settings)
            (partial / f"{number:05d}.txt").write_text(scene.caption(rng) + "\n")
    show(str(folder))


def prompts(
    count: Annotated[int, typer.Option(min=1, max=100_000)] = 296, place: Places = None, seed: Seed = 0
) -> None:
    """Print the captions of different scenes, one a line."""
    places, rng = _places(place), random.Random(seed)

    from vcore_demo.scenes import shuffled_scenes

    for scene in itertools.islice(itertools.cycle(shuffled_scenes(places, seed)), count):
        show(scene.caption(rng))


demo = group("Training data for the demo model.", clips, prompts)
