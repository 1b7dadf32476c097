"""LTX-2.3 at 121 x 1024 x 1536: a forward beside diffusers compiled, and the distilled recipe from prompt to MP4."""

import itertools
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import FlowMatchEulerDiscreteScheduler, LTX2Pipeline, LTX2VideoTransformer3DModel
from diffusers.utils import encode_video

import vcore
from benchmarks import full_size
from benchmarks.harness import Bench, Row, once, race, relative_error
from tests.helpers import edit_json
from tests.ltx2.tiny import save_pipeline
from vcore.attention import Attention, Case
from vcore.latents import ByStream
from vcore.parts import Weights
from vcore_ltx2.presets import DISTILLED_SIGMAS, REFINING_SIGMAS
from vcore_ltx2.rope import audio_ropes, video_ropes

SIZE = {"num_frames": 121, "height": 1024, "width": 1536}
PROMPT, TEXT_TOKENS, FPS = "A fox runs through snow, and its paws crunch. " * 4, 1024, 24
# Gemma 3 12B.
GEMMA = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "vocab_size": 262208}
GEMMA |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024}
UNGUIDED = {"guidance_scale": 1, "stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
UNGUIDED |= {f"audio_{name}": value for name, value in UNGUIDED.items()}


def publish(folder: Path) -> None:
    """Give a tiny checkpoint the published configurations."""
    shutil.copytree(Path(os.environ["VCORE_REFERENCE_DIR"], "published/LTX-2.3"), folder, dirs_exist_ok=True)
    edit_json(folder / "text_encoder/config.json", text_config=GEMMA)


def checkpoint(folder: Path) -> Path:
    publish(save_pipeline(folder).folder)
    for path in list(folder.rglob("*.safetensors")):
        path.unlink()
    pipe = vcore.Pipeline(folder)
    with torch.device("meta"):
        parts = [part for part in pipe.model.parts(pipe.runtime).values() if isinstance(part, Weights)]
    for name in {part.folder for part in parts}:
        pieces = itertools.chain(*(x.names.pieces(x.module.state_dict()) for x in parts if x.folder == name))
        full_size.write_pooled(folder / name / "model.safetensors", {x.stored: x.stored_shape for x in pieces})
    return folder


class Forward:
    """The same inputs for vcore's DiT and for diffusers'."""

    def __init__(self, pipe: vcore.Pipeline) -> None:
        request, config = pipe.request("", **SIZE), pipe.model.spec.dit
        device, dtype = pipe.runtime.device, pipe.runtime.dtype
        self.pipe, self.case = pipe, Case(pipe.model.geometry(request), device, dtype)

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=device, dtype=dtype)

        self.latents = ByStream(pipe.model.latent_shapes(request)).map(lambda shape: draw(*shape))
        self.text = {
            "video": draw(1, TEXT_TOKENS, config.video.width),
            "audio": draw(1, TEXT_TOKENS, config.audio.width),
        }
        self.timestep, self.length = torch.tensor([725.0], device=device), self.latents["audio"].shape[2]
        video = video_ropes(config, self.case.geometry.grid, FPS, False, device)
        self.ropes = {"video": video, "audio": audio_ropes(config, self.length, device)}

    def ours(self) -> torch.Tensor:
        backend, timesteps = self.pipe.attention[1], dict.fromkeys(self.latents, self.timestep)
        attention = Attention(backend, backend.plan(self.case))
        return self.pipe.part("dit")(self.latents, timesteps, [self.text], self.ropes, attention)["video"].flatten(2).mT

    def theirs(self, peer: torch.nn.Module) -> torch.Tensor:
        tokens = self.latents["video"].flatten(2).mT, self.latents["audio"].transpose(1, 2).flatten(2)
        size = dict(zip(("num_frames", "height", "width"), self.case.geometry.grid, strict=True))
        others = {"sigma": self.timestep, "audio_num_frames": self.length, "fps": FPS, "use_cross_timestep": True}
        return peer(*tokens, *self.text.values(), self.timestep, **size, **others).sample


def peer_dit(pipe: vcore.Pipeline) -> torch.nn.Module:
    with init_empty_weights():
        model = LTX2VideoTransformer3DModel.from_config(pipe.checkpoint.config("transformer/config.json"))
    return full_size.peer_of(pipe, model, pipe.runtime.dtype)


def peer_pipeline(**parts: Any) -> LTX2Pipeline:
    absent = dict.fromkeys(("vae", "audio_vae", "text_encoder", "tokenizer", "connectors", "transformer", "vocoder"))
    peer = LTX2Pipeline(scheduler=FlowMatchEulerDiscreteScheduler(), **absent | parts)
    peer.set_progress_bar_config(disable=True)
    return peer


def peer_text(pipe: vcore.Pipeline) -> tuple[float, dict[str, torch.Tensor]]:
    peer = peer_pipeline(tokenizer=pipe.part("tokenizer"), text_encoder=pipe.part("text_encoder"))
    encode = partial(peer.encode_prompt, PROMPT, do_classifier_free_guidance=False, max_sequence_length=TEXT_TOKENS)
    return race(encode, rounds=1)[0], dict(zip(("prompt_embeds", "prompt_attention_mask"), encode(), strict=False))


def peer_video(pipe: vcore.Pipeline, prompt: dict[str, torch.Tensor], path: Path) -> float:
    """diffusers' two stages, eager, and with the VAE in tiles as its docs advise."""
    vae, vocoder, upsampler = pipe.part("decoder").vae, pipe.part("vocoder"), pipe.part("upsampler")
    parts = {"audio_vae": pipe.part("audio_decoder").vae, "connectors": pipe.part("connectors")}
    peer = peer_pipeline(transformer=peer_dit(pipe), vae=vae, vocoder=vocoder, **parts)
    vae.enable_tiling()
    run = partial(peer, **prompt, **UNGUIDED, return_dict=False)

    def make() -> None:
        half = SIZE | {side: SIZE[side] // 2 for side in ("height", "width")}
        latents, audio = run(**half, sigmas=DISTILLED_SIGMAS, output_type="latent")
        start = {"latents": upsampler(latents.to(upsampler.dtype)), "audio_latents": audio}
        frames, sound = run(**SIZE, **start, noise_scale=REFINING_SIGMAS[0], sigmas=REFINING_SIGMAS, output_type="np")
        rate = vocoder.config.output_sampling_rate
        encode_video(frames[0], fps=FPS, audio=sound[0].cpu(), audio_sample_rate=rate, output_path=str(path))

    return race(make, rounds=1)[0]


def our_video(pipe: vcore.Pipeline, path: Path) -> tuple[float, dict[str, float]]:
    """The seconds of a second video, and those of its stages."""
    request = pipe.request(PROMPT, **SIZE, max_sequence_length=TEXT_TOKENS, seed=0)
    pipe.stream(request).save(path, overwrite=True)
    stream = pipe.stream(request)
    return once(lambda: stream.save(path, overwrite=True)), dict(stream.timings)


def measure(bench: Bench) -> Iterator[Row]:
    folder, path = checkpoint(bench.scratch / "ltx2"), bench.scratch / "ltx2.mp4"
    # Each part of the peer is timed while it is resident. On a small card vcore's time includes moving its parts.
    with vcore.Pipeline(folder, placement="turns") as pipe:
        text_seconds, prompt = peer_text(pipe)
        pipe.close()
        theirs = text_seconds + peer_video(pipe, prompt, path)
        pipe.close()
        forward, peer = Forward(pipe), peer_dit(pipe)
        yield Row("Difference of a forward from diffusers'", "", relative_error(forward.ours(), forward.theirs(peer)))
        peer.compile_repeated_blocks()
        exact, compiled = race(forward.ours, partial(forward.theirs, peer), rounds=3)
        yield Row("Forward, beside diffusers compiled", "s", exact, compiled, target=1.07)
        del forward, peer
    with vcore.Pipeline(folder, fast=True, placement="turns") as pipe:
        yield Row("The same with --fast", "s", race(Forward(pipe).ours, rounds=3)[0], compiled, target=1.5)
    for label, fast in (("", False), (" with --fast", True)):
        with vcore.load(folder, fast=fast) as pipe:
            seconds, stages = our_video(pipe, path)
        yield Row(f"Distilled, two stages, prompt to MP4{label}, beside diffusers eager", "s", seconds, theirs)
        for name in ("text", "denoise", "refine", "sound", "decode"):
            yield Row(f"Of that{label}, the stage {name}", "s", stages[name])
