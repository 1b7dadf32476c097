import random
import statistics

import numpy as np
from PIL import Image

import vcore
from vcore_demo import GAME
from vcore_demo.game import World, obeyed


def games(count, frames):
    rng = random.Random("unseen")
    return [(world := World.draw(rng), world.play(rng, frames)) for _ in range(count)]


def test_the_judge_accepts_the_game_itself_and_no_other_motion():
    [(world, actions)] = games(1, 33)
    frames = world.render(actions)
    assert len(verdicts := obeyed(frames, actions, world)) > 3 and all(verdicts)
    for wrong in (frames[[0] * 33], np.zeros_like(frames), world.render(actions[:, [1, 0, 3, 2]])):
        assert not any(obeyed(wrong, actions, world))


def test_the_toy_obeys_the_keys_on_new_pictures():
    pipe, verdicts = vcore.load("game", device="cpu"), []
    for world, actions in games(4, 49):
        video = pipe.generate(image=Image.fromarray(world.render(actions[:1])[0]), actions=actions, seed=0)
        verdicts += obeyed(video.frames, actions, world)
    assert len(verdicts) > 25 and statistics.mean(verdicts) >= 0.9
    assert sum(file.stat().st_size for file in GAME.location.rglob("*")) < 4e6


def test_the_toy_needs_only_actions_and_its_video_is_made_again(cli, tmp_path):
    (tmp_path / "work/keys.txt").write_text("d 5")
    assert cli("run", "-m", "game", "--actions", "keys.txt", "-o", "a.mp4")[0] == 0
    code, _, said = cli("run", "--config", "a.mp4", "-o", "b.mp4")
    assert code == 0, said
    assert (tmp_path / "work/a.mp4").read_bytes() == (tmp_path / "work/b.mp4").read_bytes()
