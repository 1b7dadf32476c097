"""A tiny random HunyuanVideo pipeline, saved by diffusers itself."""

import torch
import transformers
from diffusers import (
    AutoencoderKLHunyuanVideo,
    FlowMatchEulerDiscreteScheduler,
    HunyuanVideoImageToVideoPipeline,
    HunyuanVideoPipeline,
    HunyuanVideoTransformer3DModel,
)
from diffusers.pipelines.hunyuan_video import pipeline_hunyuan_video_image2video
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, LlamaConfig, LlamaModel, PreTrainedTokenizerFast

DIT = {
    "in_channels": 4,
    "out_channels": 4,
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "mlp_ratio": 2.0,
    "text_embed_dim": 32,
    "pooled_projection_dim": 16,
    "rope_axes_dim": (4, 6, 6),
}
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def randomised(module):
    """Norms start at one and biases at zero, where swapping or dropping them would go unseen."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif "embedding" not in name and "embed_tokens" not in name:
                # At the default scales the biases drown the inputs, and any prompt gives much the same video.
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    return module.eval()


def make_llama_tokenizer(template=DEFAULT_PROMPT_TEMPLATE, further=()):
    """Byte-level like LLaMA 3's, and it knows enough words for the template to take as many tokens as there."""
    special = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", *further, "<pad>"]
    split = pre_tokenizers.Split(Regex(r"[^\n\w]?\p{L}+|\d| ?[^\s\w]+|\s+"), "isolated")
    split = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    text = template["template"].replace("|>", "|>\n") + "\nuser\nsystem a red ball in the snow"
    words = dict.fromkeys([*special, *BYTES, "ĊĊ", *(word for word, _ in split.pre_tokenize_str(text))])
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = split
    tokenizer.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=special[0], pad_token=special[-1])


def make_clip_tokenizer():
    words = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({word: number for number, word in enumerate(words)}, [], model_max_length=77)


def make_dit(**changes):
    return randomised(HunyuanVideoTransformer3DModel(**DIT | changes))


def save_pipeline(folder):
    torch.manual_seed(0)
    tokenizer, tokenizer_2 = make_llama_tokenizer(), make_clip_tokenizer()
    sizes = {"intermediate_size": 24, "num_attention_heads": 2}
    llama = LlamaConfig(vocab_size=len(tokenizer), hidden_size=32, num_hidden_layers=4, num_key_value_heads=1, **sizes)
    # As in the published file, whose end token of 2 makes transformers pool at the highest id.
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    clip = CLIPTextConfig(vocab_size=len(tokenizer_2), hidden_size=16, num_hidden_layers=2, **sizes, **ids)
    vae = AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4, 4, 8, 8), layers_per_block=1, norm_num_groups=2
    )
    HunyuanVideoPipeline(
        text_encoder=randomised(LlamaModel(llama)),
        tokenizer=tokenizer,
        text_encoder_2=randomised(CLIPTextModel(clip)),
        tokenizer_2=tokenizer_2,
        transformer=make_dit(),
        vae=randomised(vae),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=5.0),
    ).save_pretrained(folder)
    return folder


def save_image_pipeline(folder, base, variant):
    """From the text-to-video pipeline `base`. LLaVA's 576 tokens are of two pixels a side here."""
    torch.manual_seed(1)
    tokenizer = make_llama_tokenizer(pipeline_hunyuan_video_image2video.DEFAULT_PROMPT_TEMPLATE, ["<image>"])
    sizes = {"intermediate_size": 24, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(hidden_size=16, num_hidden_layers=2, image_size=48, patch_size=2, **sizes)
    text = LlamaConfig(vocab_size=len(tokenizer), hidden_size=32, num_hidden_layers=4, **sizes)
    image = tokenizer.convert_tokens_to_ids("<image>")
    llava = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=image)
    llava.pad_token_id = tokenizer.pad_token_id
    joined = {"in_channels": 9, "guidance_embeds": False} if variant == "latent_concat" else {}
    parts = {
        "text_encoder": randomised(transformers.LlavaForConditionalGeneration(llava)),
        "tokenizer": tokenizer,
        "image_processor": transformers.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size=48),
        "transformer": make_dit(image_condition_type=variant, **joined),
    }
    pipeline = HunyuanVideoImageToVideoPipeline(**base.components | parts)
    pipeline.save_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
