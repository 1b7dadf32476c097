"""Tells from a LoRA's name whether it is for the high-noise or the low-noise expert."""

import itertools
import re
from pathlib import Path

_EXPERTS = {"high": 1, "low": 2, "hn": 1, "ln": 2}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^\W_]+")
_BOTH = re.compile(r"(high|low)[\W_]*(noise)?[\W_]*(and)?[\W_]*(high|low)(?!er)", re.IGNORECASE)
# After these, "high" describes the file. Before another word, as in "low_poly", it describes that word.
_TECHNICAL = re.compile(
    r"[0-9]+\b(?! [kp]\b)|(lora|model|expert|final|[it] 2 v)\b|(v|e|r|dim|epoch|step|fp|bf|a) [0-9]"
)
# What trainers call a checkpoint and its folders, below the folder that the user named.
_NUMBERED = re.compile(r"(epoch|steps?|checkpoint|lora_weights|export)?[-_0-9]*")
_SUFFIX = re.compile(r"\.(safetensors|sft|gguf|pth?)$")


def _named(name: str) -> set[int]:
    if (both := _BOTH.search(name)) and both[1].lower() != both[4].lower():
        return {1, 2}
    words = _WORDS.findall(re.sub(r"(?i)(high|low)(noise)", r"_\1_\2_", name))
    certain, likely = set(), set()
    for index, word in enumerate(words):
        if expert := _EXPERTS.get(word.lower()):
            rest = " ".join(words[index + 1 :])
            if rest.lower().startswith("noise"):
                certain.add(expert)
            elif not rest or _TECHNICAL.match(rest.lower()) or (word.isupper() and not words[index + 1].isupper()):
                likely.add(expert)
    return certain or likely


def expert_by_name(path: Path) -> int | None:
    """1 for high noise, 2 for low, or None. The file's name comes first, then its folder's."""
    folders = itertools.dropwhile(_NUMBERED.fullmatch, (folder.name for folder in path.absolute().parents))
    experts = _named(_SUFFIX.sub("", path.name)) or _named(next(folders, ""))
    return experts.pop() if len(experts) == 1 else None
