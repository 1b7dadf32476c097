"""Gives the toy game the demo's VAE, so that the package holds it once."""

from vcore.checkpoint import Checkpoint, Layout
from vcore.files import read_json
from vcore_demo import FOLDER, GAME


def find(checkpoint: Checkpoint) -> Layout | None:
    if checkpoint.folder != GAME.location or checkpoint.file:
        return None
    index, vae = {"_class_name": "MatrixGame2CausalDMDPipeline"}, FOLDER / "vae"
    configs = {"model_index.json": index, "vae/config.json": read_json(vae / "config.json")}
    return Layout(configs=configs, places={"vae": vae.as_posix()})
