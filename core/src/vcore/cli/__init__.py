"""The `vcore` command. It imports only the subcommand that is asked for."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from vcore._registry import registry
from vcore.errors import VcoreError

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


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        return print(_usage(), flush=True)
    if arguments[0] == "--version":
        import vcore

        return print(f"vcore {vcore.__version__}", flush=True)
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
    try:
        typer.main.get_command(app).main(_dashed(arguments[1:]), prog_name=f"vcore {name}")
    except SystemExit as end:
        if end.code:
            raise
    return None


def _terminate(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)  # Unwinds, so that a partial file is removed.


def main(arguments: Sequence[str] | None = None) -> None:
    from vcore.cli.terminal import say, showing_log

    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # nohup ignores SIGHUP, and that must hold.
    previous = {n: signal.signal(n, _terminate) for n in endings if signal.getsignal(n) != signal.SIG_IGN}
    running[:] = sys.argv[1:] if arguments is None else arguments
    try:
        with showing_log():
            _dispatch(running)
    except VcoreError as error:
        if os.environ.get("VCORE_TRACEBACK"):
            raise
        say(f"error: {error}", on_every_rank=True)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As in `vcore plugins | head`. Typer ends its commands the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        sys.exit(1)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
