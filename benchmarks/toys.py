"""Untrained toy models of Wan and MiniMax-H3, and the demo's scenes in 8 x 8 pixels to train them on.

The pixels themselves serve as latents, and so does the wave of each bounce's click. So the VAEs are never run.
"""

import itertools
import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

import vcore
from vcore_demo import FOLDER
from vcore_demo.scenes import REST_HEIGHT, Scene, photograph
from vcore_demo.words import COLOURS, PLACES, SHAPES
from vcore_train.data.columns import to_cells
from vcore_train.encoders import encode_prompts

SIDE, CLIPS_A_SCENE = 8, 16
SCENES = [
    Scene(colour, shape, "bouncing", place) for colour, shape, place in itertools.product(COLOURS, SHAPES, PLACES)
]
random.Random(0).shuffle(SCENES)
HELD_OUT, SEEN = SCENES[:12], SCENES[12:]
WAN = {"height": 8 * SIDE, "width": 8 * SIDE, "num_frames": 21, "num_inference_steps": 20, "guidance_scale": 2}
H3 = {"height": 16 * SIDE, "width": 16 * SIDE, "num_frames": 22}


def caption(scene: Scene) -> str:
    return f"a {scene.colour} {scene.shape} bouncing {PLACES[scene.place][0]}"


def bouncing(scene: Scene, frames: int, moments: int, rng: random.Random) -> tuple[Tensor, Tensor]:
    """Pixels [3, frames, SIDE, SIDE], and for each ear the clicks' wave and loudness, [2, 2, moments]."""
    radius, x, height, start = 1.1, rng.uniform(-1, 1), rng.uniform(0.8, 1.2), rng.random()
    seen, heard = ((start + torch.arange(count) / count * frames / 4) % 1 for count in (frames, moments))
    y = radius * REST_HEIGHT[scene.shape] + 4 * height * seen * (1 - seen)
    centres = torch.stack([torch.full_like(y, x), y, torch.full_like(y, 0.6)], -1)
    pixels = photograph(scene, centres, radius, torch.zeros(frames), (SIDE, SIDE), samples=4)
    # A click is a burst of noise that dies away, and is louder in the nearer ear.
    loudness = (-3 * heard).exp() * torch.tensor([1 - x / 2, 1 + x / 2])[:, None]
    wave = loudness * torch.tensor([rng.gauss(0, 1) for _ in range(moments)])
    return (pixels.movedim(-1, 0) / 255 - 0.5) * 4, torch.stack([wave, loudness - 0.3], 1) * 1.5


def save_rows(model: Path, folder: Path) -> Path:
    """As FastVideo lays them out."""
    pipe, rng, rows = vcore.Pipeline(model, device="cpu"), random.Random(0), []
    shapes = pipe.model.latent_shapes(pipe.defaults())
    for scene, text in zip(
        SEEN, encode_prompts(pipe.model.trainable(), pipe.runtime, [*map(caption, SEEN)]), strict=True
    ):
        for _ in range(CLIPS_A_SCENE):
            video, audio = bouncing(scene, shapes["video"][2], shapes.get("audio", (1,) * 3)[2], rng)
            tensors = {"vae_latent": video, **text, **({"audio_latent": audio} if "audio" in shapes else {})}
            rows.append({key: cell for name, x in tensors.items() for key, cell in to_cells(name, x).items()})
    folder.mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return folder


def save_wan(folder: Path) -> Path:
    """With the demo's text encoder."""
    from diffusers import AutoencoderKLWan, WanTransformer3DModel

    shutil.copytree(FOLDER, folder, ignore=shutil.ignore_patterns("transformer", "vae"))
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 3, "ffn_dim": 192, "freq_dim": 64}
    WanTransformer3DModel(in_channels=3, out_channels=3, text_dim=64, **sizes).save_pretrained(folder / "transformer")
    vae = AutoencoderKLWan(base_dim=4, z_dim=3, num_res_blocks=1, latents_mean=[0] * 3, latents_std=[1] * 3)
    vae.save_pretrained(folder / "vae")
    (folder / "vcore.json").write_text(json.dumps({"version": 1, **WAN, "flow_shift": 3, "negative_prompt": ""}))
    return folder


def with_two_experts(source: Path, folder: Path) -> Path:
    """Both start as the source's DiT."""
    shutil.copytree(source, folder)
    shutil.copytree(source / "transformer", folder / "transformer_2")
    index = json.loads((folder / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def _qwen(folder: Path, width: int) -> None:
    """Its layers do nothing, so it gives each word a random vector."""
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen3VLConfig, Qwen3VLForConditionalGeneration

    tokenizer = Qwen2Tokenizer({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    tokenizer.add_tokens(sorted({f" {word}" for scene in SCENES for word in caption(scene).split()}))
    text = {"hidden_size": width, "intermediate_size": 4, "num_hidden_layers": 50, "vocab_size": len(tokenizer)}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 4, "num_heads": 2, "out_hidden_size": width}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    model = Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=vision)).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_() if "embed_tokens" in name else parameter.zero_()
    for name, part in {"tokenizer": tokenizer, "processor": Qwen2VLImageProcessorPil(), "text_encoder": model}.items():
        part.save_pretrained(folder / name)
    (folder / "processor/video_preprocessor_config.json").write_text(
        json.dumps({"size": {"shortest_edge": 1024, "longest_edge": 1 << 20}})
    )


def save_h3(folder: Path) -> Path:
    import diffusers

    torch.manual_seed(0)
    _qwen(folder, 32)
    dit = {"num_attention_heads": 2, "attention_head_dim": 32, "hidden_size": 64, "num_layers": 3, "ffn_dim": 128}
    dit |= {"num_refiner_layers": 1, "in_channels": 3, "audio_in_channels": 2, "text_dim": 32, "freq_dim": 32}
    dit |= {"time_embed_hidden_dim": 64, "time_embed_dim": 32, "rope_freq_dim": 5, "rope_theta": 100.0}
    vae = {"block_out_channels": (32,) * 4, "layers_per_block": 1, "spatial_downsample_factors": (2,) * 4}
    vae |= {"temporal_downsample_factors": (1, 2, 2, 1), "decoder_num_layers": 1, "decoder_num_attention_heads": 1}
    audio = {"encoder_dim": 2, "encoder_rates": (4, 5), "latent_dim": 24, "decoder_dim": 8, "decoder_rates": (5, 4)}
    audio |= {"decoder_kernel_sizes": (9, 8), "sampling_rate": 800}

    def plain(count: int) -> dict[str, object]:
        return {"latent_channels": count, "latents_mean": [0.0] * count, "latents_std": [1.0] * count}

    parts = {
        "transformer": diffusers.MiniMaxH3Transformer3DModel(**dit),
        "vae": diffusers.AutoencoderKLMiniMaxH3(**vae, **plain(3)),
        "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio(**audio, **plain(2)),
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=12.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=3.0),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    index = {name: ["diffusers", type(part).__name__] for name, part in parts.items()}
    (folder / "modular_model_index.json").write_text(json.dumps({"_class_name": "MiniMaxH3ModularPipeline", **index}))
    (folder / "vcore.json").write_text(json.dumps({"version": 1, **H3}))
    return folder
