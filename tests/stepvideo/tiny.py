"""A tiny random Step-Video checkpoint in the published layout."""

import io
import json
import string

import sentencepiece
import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

from vcore_stepvideo import names
from vcore_stepvideo.dit import StepVideoDiT
from vcore_stepvideo.presets import NEGATIVE_MAGIC, POSITIVE_MAGIC
from vcore_stepvideo.spec import DiTConfig, LLMConfig, VAEConfig
from vcore_stepvideo.step_llm import StepLLM
from vcore_stepvideo.vae.decoder import StepVideoDecoder
from vcore_stepvideo.vae.encoder import StepVideoEncoder

SMALL = {"height": 32, "width": 48, "num_frames": 17, "num_inference_steps": 2, "seed": 0}
SMALL_FLAGS = ["--height", 32, "--width", 48, "--num-frames", 17, "--steps", 2, "--device", "cpu"]

DIT = {"num_layers": 2, "num_attention_heads": 3, "in_channels": 4, "out_channels": 4, "caption_channels": [48, 16]}
VAE = {"z_channels": 4, "num_res_blocks": 1, "encoder_stem_channels": 2, "norm_num_groups": 2}
VAE |= {"block_out_channels": [8, 8, 16, 16]}
LLM = {"num_layers": 2, "hidden_size": 48, "num_attention_heads": 6, "num_attention_groups": 2, "ffn_hidden_size": 64}
LLM |= {"padded_vocab_size": 192}
CLIP = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 256}

CLIP_FOLDER = "hunyuan_clip/clip_text_encoder"
WORDS = ["red", "ball", "cat", "runs", "in", "the", "snow"]


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def random_state(module):
    """Norms start at one and biases at zero, where swapping or dropping them would go unseen."""
    return {name: x + 0.2 * torch.randn_like(x) if x.ndim == 1 else x for name, x in module.state_dict().items()}


def save_shards(tensors, folder, stem):
    files = {name: f"{stem}-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    write_json(folder / f"{stem}.safetensors.index.json", {"weight_map": files})
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)


def save_configs(folder, dit=DIT, vae=VAE, llm=LLM, clip=CLIP):
    index = {"scheduler": ["stepvideo", "FlowMatchDiscreteScheduler"], "transformer": ["stepvideo", "StepVideoModel"]}
    write_json(folder / "model_index.json", {"_class_name": "StepVideoPipeline", **index})
    write_json(folder / "scheduler/scheduler_config.json", {"reverse": False, "solver": "euler", "device": None})
    for part, config in {"transformer": dit, "vae": vae, "step_llm": llm, CLIP_FOLDER: clip}.items():
        if config is not None:
            write_json(folder / part / "config.json", config)
    return folder


def save_tokenizers(folder):
    model, texts = io.BytesIO(), [" ".join(WORDS), string.ascii_letters, POSITIVE_MAGIC, NEGATIVE_MAGIC]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=160,
        character_coverage=1,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    (folder / "step_llm/step1_chat_tokenizer.model").write_bytes(model.getvalue())

    special = ["[PAD]", *(f"[unused{index}]" for index in range(1, 100)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    chinese = sorted(character for character in set(POSITIVE_MAGIC + NEGATIVE_MAGIC) if not character.isascii())
    write_json(folder / "hunyuan_clip/tokenizer/tokenizer_config.json", {"do_lower_case": True})
    (folder / "hunyuan_clip/tokenizer/vocab.txt").write_text("\n".join([*special, *letters, *WORDS, *chinese]), "utf-8")


def save_pipeline(folder):
    torch.manual_seed(0)
    save_tokenizers(save_configs(folder))
    dit = names.DIT.to_stored(random_state(StepVideoDiT(DiTConfig(**DIT))))
    save_shards(dit, folder / "transformer", "diffusion_pytorch_model")
    save_shards(names.LLM.to_stored(random_state(StepLLM(LLMConfig(**LLM)))), folder / "step_llm", "model")
    vae = names.DECODER.to_stored(random_state(StepVideoDecoder(VAEConfig(**VAE))))
    vae |= names.ENCODER.to_stored(random_state(StepVideoEncoder(VAEConfig(**VAE))))
    save_file(vae, folder / "vae/vae_v2.safetensors")
    bert = {f"bert.{name}": tensor for name, tensor in random_state(BertModel(BertConfig(**CLIP))).items()}
    torch.save(bert | {"logit_scale": torch.ones(())}, folder / CLIP_FOLDER / "pytorch_model.bin")
    return folder
