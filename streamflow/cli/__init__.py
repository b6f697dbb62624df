"""The `streamflow` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from streamflow.errors import StreamflowError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 if all is well, 1 if some videos are broken, and 2 if it could not be carried out."""
    from streamflow.cli import monitor, prepare, probe
    from streamflow.cli.terminal import say

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="streamflow", description="Check and prepare videos, race loaders, watch runs."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    probe.add_command(commands.add_parser("probe", help="list a dataset's codecs, sizes, rates and broken files"))
    prepare.add_command(commands.add_parser("prepare", help="re-encode a dataset once, so that it reads much faster"))
    monitor.add_command(commands.add_parser("monitor", help="show several running processes on one live page"))
    commands.add_parser("bench", help="race video loaders on this machine")
    try:
        if words[:1] == ["bench"]:
            from streamflow import bench

            return bench.main(words[1:], prog="streamflow bench") or 0
        arguments = parser.parse_args(words)
        if "run" not in arguments:
            parser.print_help(sys.stderr)
            return 2
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except StreamflowError as error:
        say(f"streamflow: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough; Python's last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
