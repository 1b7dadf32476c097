"""Skywork's own repository, which holds all four models beside Wan's original VAE and CLIP."""

from dataclasses import replace

from vcore.checkpoint import Checkpoint, Layout
from vcore.errors import VcoreError, listing
from vcore_wan.layouts import original

# The folder, the config and the weights of each.
_MODELS = {
    "base": ("base_distilled_model", "config.json", "base_distill.safetensors"),
    "gta": ("gta_distilled_model", "config.json", "gta_keyboard2dim.safetensors"),
    "templerun": ("templerun_distilled_model", "config.json", "templerun_7dim_onlykey.safetensors"),
    "foundation": ("base_model", "base_config.json", "diffusion_pytorch_model.safetensors"),
}


def games(checkpoint: Checkpoint) -> list[str]:
    """Those whose configs are here. In a folder, the ones with their weights come first."""
    present = [game for game, (folder, config, _) in _MODELS.items() if checkpoint.has(f"{folder}/{config}")]
    return sorted(
        present, key=lambda game: not checkpoint.hub_id and not checkpoint.has(f"{_MODELS[game][0]}/{_MODELS[game][2]}")
    )


def find(checkpoint: Checkpoint) -> Layout | None:
    """For a copy without the repository's index."""
    index = {"model_index.json": {"_class_name": "MatrixGame2I2VPipeline"}}
    return Layout(configs=index) if not checkpoint.file and games(checkpoint) else None


def opened(checkpoint: Checkpoint, game: str) -> Checkpoint:
    if game not in (present := games(checkpoint)):
        held = f"has only {listing(present)}" if present else "is not Skywork's repository, and holds one model"
        raise VcoreError(f"the model's option game cannot be {game}, since {checkpoint.name} {held}")
    folder, config, weights = _MODELS[game]
    dit = checkpoint.config(f"{folder}/{config}")
    as_wan = Layout(configs={"./config.json": {**dit, "_class_name": "WanModel", "model_type": "i2v"}})
    wan = original.layout(replace(checkpoint, layout=as_wan))
    assert wan
    kind = "MatrixGame2I2VPipeline" if game == "foundation" else "MatrixGame2CausalDMDPipeline"
    places = {part: wan.places[part] for part in ("vae", "image_encoder")}
    configs = {f"{part}/config.json": wan.configs[f"{part}/config.json"] for part in places}
    configs |= {"model_index.json": {"_class_name": kind}, "transformer/config.json": dit}
    return replace(checkpoint, layout=Layout(configs=configs, places={**places, "transformer": f"{folder}/{weights}"}))
