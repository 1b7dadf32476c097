"""The dotted names, commands and flags that the pages mention exist."""

import pkgutil
import re

import pytest

from tests.docs.flags import benchmark_flags, command_of, model_flags
from tests.docs.pages import PAGES, name_of, prose, snippets

FILE_SUFFIXES = (".json", ".git")
OTHER_PROGRAMS = ("pip", "pytest", "ruff", "torchrun", "git", "hf", "fastvideo")


def without_fastvideos_column(text):
    """A table whose first heading names FastVideo has that program's flags in its first column."""
    table = re.compile(r"^\| FastVideo[^|]*\|.*\n(\|.*\n)+", re.M)
    return table.sub(lambda match: re.sub(r"^\|[^|]*", "", match[0], flags=re.M), text)


def spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def unknown_names(text):
    names = set(re.findall(r"(?<![\w./-])vcore(?:_\w+)?(?:\.[A-Za-z_]\w*)+", text))
    return sorted(name for name in names if not name.endswith(FILE_SUFFIXES) and not exists(name))


def unknown_words(span, commands):
    """A flag must be that of the command before it, or without one, of any command."""
    program, *words = span.split() or [""]
    if program in OTHER_PROGRAMS:
        return []
    known = set().union(benchmark_flags(), model_flags(), *commands.values())
    if program == "vcore" and words:
        command = command_of(words, commands)
        known, rest = commands[command], words[len(command) :]
        is_group = any(other[:-1] == command for other in commands if other)
        if is_group and rest and re.fullmatch(r"[a-z][\w-]*", rest[0]):
            return [rest[0]]
    return [flag for flag in re.findall(r"(?<![\w-])--\w[\w-]*", span) if flag.replace("_", "-") not in known]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_dotted_names_exist(page):
    """Also in Python snippets, since a branch may not run. An excerpt is compared with its file instead."""
    code = [x.code for x in snippets(page) if x.language == "python" and not re.match(r"# \S+/", x.code)]
    assert unknown_names("\n".join([*spans(prose(page)), *code])) == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_and_flags_exist(page, commands):
    assert [span for span in spans(without_fastvideos_column(prose(page))) if unknown_words(span, commands)] == []


def test_what_does_not_exist_is_noticed(commands):
    text = "vcore.load(x), vcore.json, vcore.stage.Stage, vcore.stage.Absent and vcore_wan.absent"
    assert unknown_names(text) == ["vcore.stage.Absent", "vcore_wan.absent"]
    wrong = {"--absent 1": "--absent", "vcore decode --lora x": "--lora", "vcore sta tune": "tune", "vcore go": "go"}
    assert {span: unknown_words(span, commands) for span in wrong} == {span: [word] for span, word in wrong.items()}
