"""The ways in which a setting's name may be written."""

import re

# Other names that people and other programs use for the same settings.
_ALIASES = {
    "caption": "prompt",
    "text": "prompt",
    "steps": "num_inference_steps",
    "image_path": "image",
    "loras": "lora",
    "lora_path": "lora",
    "model_path": "model",
    "output_path": "output",
}


def setting_name(key: object) -> str:
    """The setting that a key or a column heading means."""
    name = re.sub(r"[\s_-]+", "_", str(key).strip().lower()).strip("_")
    return _ALIASES.get(name, name)
