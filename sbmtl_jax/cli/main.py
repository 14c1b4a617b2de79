"""The `sbmtl` command. Nothing heavy is imported until a command runs, so help is instant."""

import gc
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence

from absl import flags

from sbmtl_jax import __version__
from sbmtl_jax.cli import evaluate, export, fit, label, predict, prepare, report, suggest, train
from sbmtl_jax.cli.flags import help_text, parse
from sbmtl_jax.errors import Diverged, InputError, Stopped
from sbmtl_jax.files import check_local

COMMANDS = {
    "label": label,
    "suggest": suggest,
    "predict": predict,
    "fit": fit,
    "evaluate": evaluate,
    "export": export,
    "train": train,
    "prepare": prepare,
    "report": report,
}
FAILED, BAD_INPUT, _CLOSED_PIPE = 1, 2, 141


def _usage() -> str:
    lines = [
        f"  {name:10}{(module.__doc__ or '').splitlines()[0]}" for name, module in COMMANDS.items()
    ]
    return "\n".join(
        [
            "usage: sbmtl COMMAND [--flag=value ...]",
            "",
            *lines,
            "",
            "sbmtl COMMAND --help lists its flags.",
        ]
    )


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("--help", "-h", "help", "--version"):
        print(__version__ if "--version" in arguments else _usage())
        return 0
    name, *rest = arguments
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}; use {', '.join(COMMANDS)}.")
    command, values = COMMANDS[name], flags.FlagValues()
    command.define(values)
    if {"--help", "-h"} & set(rest):
        print(f"{command.__doc__}\n{help_text(values)}")
        return 0
    try:
        positional = parse(values, rest)
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}; see sbmtl {name} --help.") from None
    if positional and not getattr(command, "TAKES_ARGUMENTS", False):
        raise InputError(f"{positional[0]!r} belongs to no flag; write flags as --name=value.")
    check_local(values.out or "")
    return command.run(values, *positional) or 0


def main(arguments: Sequence[str] | None = None) -> int:
    gc.set_threshold(20_000)  # Importing and tracing make many objects and little garbage.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console may lack the script of a class name.
            stream.reconfigure(errors="backslashreplace")
    log = logging.getLogger("sbmtl_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except InputError as error:
        message, status = str(error), BAD_INPUT
    except BrokenPipeError:  # The reader has what it wants, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        status = FAILED
    except Diverged as error:
        message, status = str(error), FAILED
    except Stopped as error:
        message, status = str(error), 128 + signal.SIGTERM
    except KeyboardInterrupt:
        message, status = "Interrupted.", 128 + signal.SIGINT
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "RESOURCE_EXHAUSTED|Out of memory", str(error)
        ):
            raise
        message, status = "Out of memory; use fewer or smaller images at once.", FAILED
    print(f"sbmtl: {message}", file=sys.stderr)
    return status
