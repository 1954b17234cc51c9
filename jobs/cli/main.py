"""The entry point of the `tnf` command: signal handling and exit statuses."""

import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from jobs.cli.output import configure_logging
from jobs.cli.parser import build_parser
from tnf_core.errors import TnfError

log = logging.getLogger("tnf")

_RESUMABLE_COMMANDS = ("run", "fit", "fit-perceptual", "tokenize", "learn", "sample", "demo")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 on success, 1 for a `TnfError`, 2 for invalid arguments, or 128 plus a signal."""
    arguments = build_parser().parse_args(argv)
    configure_logging()
    # A shell script's background jobs start with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))

    # Imported after parsing, so that --help and usage errors are immediate.
    from jobs.cli.commands import execute_command

    try:
        execute_command(**vars(arguments))
    except TnfError as error:
        log.error("%s", error)
        sys.exit(1)
    except (KeyboardInterrupt, SystemExit) as interruption:
        is_resumable = arguments.command in _RESUMABLE_COMMANDS
        log.warning("stopped%s", "; run the same command again to resume" if is_resumable else "")
        is_sigint = isinstance(interruption, KeyboardInterrupt)
        sys.exit(128 + (signal.SIGINT if is_sigint else signal.SIGTERM))
    sys.exit(0)
