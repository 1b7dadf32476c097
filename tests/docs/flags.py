"""The real flags of the commands, and ways to read and change a command line."""

import contextlib
import functools
import io
import re
from unittest import mock

import vcore.cli
from vcore_enhance.interpolate import Interpolate
from vcore_enhance.upscale import Upscale
from vcore_hunyuan.model import Hunyuan
from vcore_matdiff.model import MatDiff
from vcore_stepvideo.model import StepVideo
from vcore_wan.matrix.model import MatrixGame
from vcore_wan.model import Wan


def help_of(main, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
    return out.getvalue()


def vcore_commands(*words):
    """The flags of each command and group, by its words, as `--help` lists them."""
    text = help_of(vcore.cli.main, *words)
    options, _, commands = text.partition("\nCommands:")
    lists = re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)", options, re.M)
    found = {words: {"--help", *re.findall(r"-[\w-]+", " ".join(lists))}}
    for name in re.findall(r"^  (\S+)", commands, re.M):
        found |= vcore_commands(*words, name)
    return found if words else found | {(): {"--help", "--version"}}


@functools.cache
def benchmark_flags():
    from benchmarks.__main__ import main

    with mock.patch("sys.argv", ["benchmarks", "--help"]):
        return set(re.findall(r"--[\w-]+", help_of(lambda _: main())))


@functools.cache
def model_flags():
    """`vcore run` takes a model's own settings as flags, which its help does not list."""
    kinds = (Wan, Hunyuan, StepVideo, MatrixGame, MatDiff, Interpolate, Upscale)
    return {f"--{name.replace('_', '-')}" for kind in kinds for name in kind.request_type.model_fields}


def command_of(arguments, commands):
    """The longest run of first words that names a command."""
    return max((words for words in commands if words == tuple(arguments[: len(words)])), key=len)


def values(arguments, *flags):
    return [arguments[at + 1] for at, word in enumerate(arguments) if word in flags]


def value(arguments, *flags, default=None):
    return next(iter(values(arguments, *flags)), default)


def without(arguments, *flags):
    """For flags that take a value."""
    return [word for word, before in zip(arguments, ["", *arguments], strict=False) if not {word, before} & {*flags}]


def capped(arguments, caps):
    """Each flag is replaced, since one that is repeated is refused. A smaller value stays."""
    small = [(flag, str(min(cap, int(value(arguments, flag, default=cap))))) for flag, cap in caps.items()]
    return [*without(arguments, *caps), *(word for pair in small for word in pair)]


def normalised(arguments):
    """With `--num_frames=5` as `--num-frames 5`, and `--steps` under that name."""
    words = []
    for word in arguments:
        if word.startswith("--"):
            flag, equals, text = word.partition("=")
            words += [flag.replace("_", "-").replace("--num-inference-steps", "--steps"), *[text] * len(equals)]
        else:
            words.append(word)
    return words
