"""The `vcore` command. It imports only the subcommand that is asked for."""

import difflib
import itertools
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from vcore._engine.registry import registry
from vcore.cli.terminal import drop_unwritable_output, plain_message, show, showing_log, try_to_say
from vcore.errors import VcoreError, listing

HELP_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
running: list[str] = []
"""The arguments of the command that runs, for its ranks to repeat."""


def _usage() -> str:
    commands = [claims[0][1] for claims in registry().claims("command").values()]
    commands.sort(key=lambda command: not command.target.startswith("vcore."))  # The core's first.
    lines = [f"  {command.name:<10} {command.summary}" for command in commands]
    return "\n".join(
        [
            "Usage: vcore COMMAND [OPTIONS]\n\nGenerate video with diffusion transformers.\n\nCommands:",
            *lines,
            '\nTry: vcore run "a red ball bouncing in the snow"\nMore: vcore COMMAND --help, vcore --version',
        ]
    )


def _dashed(arguments: Sequence[str]) -> list[str]:
    """Read --num_frames as --num-frames."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    dashed = []
    for argument in arguments[:end]:
        flag, equals, value = argument.partition("=")
        is_flag = flag.startswith("--") and flag[2:].replace("-", "_").isidentifier()
        dashed.append(flag.replace("_", "-") + equals + value if is_flag else argument)
    return [*dashed, *arguments[end:]]


def _refuse_repeats(command: Any, arguments: list[str]) -> None:
    """Typer keeps only a flag's last value. This changes `command` to keep all, and refuses any that differ."""
    single = [flag for flag in command.params if flag.param_type_name == "option" and not (flag.multiple or flag.count)]
    for flag in single:
        flag.multiple = True
    context = command.context_class(command, **{**command.context_settings, "resilient_parsing": True})
    given, rest, _ = command.make_parser(context).parse_args(list(arguments))
    for flag in single:
        if len(values := dict.fromkeys(given.get(flag.name, ()))) > 1:
            names = "/".join([*flag.opts, *flag.secondary_opts])
            raise VcoreError(f"{names} takes one value, and was given {listing(map(repr, values))}. Keep one")
    if rest and rest[0] in getattr(command, "commands", ()):
        _refuse_repeats(command.commands[rest[0]], rest[1:])


def _as_assignments(command: Any, arguments: list[str]) -> list[str]:
    """Read `--name VALUE` as `--set name=VALUE` if the command lacks that flag: the model may have the setting."""
    options = {name: flag for flag in command.params if flag.param_type_name == "option" for name in flag.opts}
    switches = ["--help", *(name for name, flag in options.items() if flag.is_flag)]
    read, rest = list[str](), iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if argument == "--":
            read += [argument, *rest]
        elif name in options:
            read += [argument, *itertools.islice(rest, 0 if equals or options[name].is_flag else 1)]
        elif not re.fullmatch(r"--[a-z][\w-]*", name) or difflib.get_close_matches(name, switches, 1, 0.9):
            read.append(argument)
        elif equals or not (value := next(rest, "--")).startswith("--"):
            read += ["--set", f"{name[2:]}={value}"]
        else:
            return arguments  # Typer reports the flag.
    return read


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        return show(_usage())
    if arguments[0] == "--version":
        import vcore

        return show(f"vcore {vcore.__version__}")
    if list(arguments) in (["plugins"], ["plugins", "--json"]):  # Starting Typer would double the time.
        from vcore.cli.listing import list_plugins

        return list_plugins("--json" in arguments)
    if (" " in arguments[0] or arguments[0] == "generate") and arguments[0] not in registry().claims("command"):
        raise VcoreError('the command that makes video is `run`, as in: vcore run "a red ball bouncing in the snow"')
    import typer

    name, app = arguments[0], registry().load("command", arguments[0])
    if not isinstance(app, typer.Typer):
        function, app = app, typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command(name, context_settings=HELP_SETTINGS)(function)
    given = _dashed(arguments[1:])
    given = _as_assignments(typer.main.get_command(app), given) if name == "run" else given
    _refuse_repeats(typer.main.get_command(app), given)
    try:
        typer.main.get_command(app).main(given, prog_name=f"vcore {name}")
    except SystemExit as end:
        if end.code:
            raise
    return None


def _terminate(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)  # Unwinds, so that a partial file is removed.


def main(arguments: Sequence[str] | None = None) -> None:
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # nohup ignores SIGHUP, and that must hold.
    previous = {n: signal.signal(n, _terminate) for n in endings if signal.getsignal(n) != signal.SIG_IGN}
    running[:] = sys.argv[1:] if arguments is None else arguments
    try:
        with showing_log():
            _dispatch(running)
        print(end="", flush=True)  # A plugin's `print` may still be in the buffer.
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As in `vcore plugins | head`. Typer ends its commands the same way.
        sys.exit(1)
    except Exception as error:
        if os.environ.get("VCORE_TRACEBACK") or (message := plain_message(error)) is None:
            raise
        try_to_say(f"error: {message}", on_every_rank=True)
        sys.exit(1)
    finally:
        drop_unwritable_output()
        for number, handler in previous.items():
            signal.signal(number, handler)
