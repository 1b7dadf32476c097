"""Reads YAML with every value as text, for the option that owns it to interpret.

YAML's own guesses would make the prompt `yes` a boolean and the seed `0123` the number 83.
"""

import itertools
import logging
import re
from pathlib import Path
from typing import Any

import yaml

from vcore.errors import VcoreError

log = logging.getLogger("vcore")

MAX_VALUES = 100_000
_COMMENT = re.compile(r"[ \t]+#\S")


def parse_yaml(text: str, path: Path) -> Any:
    """A blank is None, except for a prompt, where it is the empty one."""
    count = itertools.count()

    def value(node: yaml.Node, key: str = "") -> Any:
        where = f"{path}, line {node.start_mark.line + 1}"
        if next(count) > MAX_VALUES:  # Aliases can multiply a short file beyond any memory.
            raise VcoreError(f"{path} holds more than {MAX_VALUES:,} values, which is the limit")
        if isinstance(node, yaml.SequenceNode):
            return [value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            pairs = {}
            for name, item in ((str(value(name)), item) for name, item in node.value):
                if name in pairs:
                    raise VcoreError(f"{path}, line {item.start_mark.line + 1}: {name} is given twice")
                pairs[name] = value(item, name)
            return pairs
        assert isinstance(node, yaml.ScalarNode)
        is_prompt = key.lower().endswith("prompt")
        if is_prompt and not node.style and _COMMENT.match(text, node.end_mark.index):
            log.warning(f"{where}: YAML takes # as the start of a comment. Put the prompt in quotes to keep the rest")
        blank = node.value in ("null", "Null", "NULL", "~") or (not node.value and not is_prompt)
        return None if blank and not node.style else node.value

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return root and value(root)
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or bracket is noticed far from where it opened.
        lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        where = f"lines {lines[0]} to {lines[1]}" if len(lines) > 1 else f"line {lines[0]}"
        raise VcoreError(f"{path}, {where}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise VcoreError(f"{path} is not valid YAML: {error}") from None
