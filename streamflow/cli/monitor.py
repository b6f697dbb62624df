"""`streamflow monitor`: one live page for several processes."""

import argparse
import threading

from streamflow.errors import UsageError
from streamflow.monitor.exporter import DEFAULT_PORT, LOOPBACK

_PORT = 19090


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show the processes that call serve_metrics() on one live page, until Ctrl-C."
    parser.add_argument(
        "urls",
        nargs="*",
        default=[f"{LOOPBACK}:{DEFAULT_PORT}"],
        metavar="URL",
        help=f"where a process serves: a URL, HOST:PORT, or a port of this machine (default: {DEFAULT_PORT})",
    )
    parser.add_argument("--port", type=int, default=_PORT, help=f"the page's port; 0 takes any (default: {_PORT})")
    parser.add_argument("--host", default=LOOPBACK, help=f"the address to serve it on (default: {LOOPBACK})")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from streamflow.monitor.board import Board
    from streamflow.monitor.remote import RemoteTimeline, page_address
    from streamflow.monitor.server import MetricsServer

    if not 0 <= arguments.port <= 65535 or not arguments.host:
        raise UsageError("--port must be from 0 to 65535, and --host an address of this machine")
    addresses = dict.fromkeys(map(page_address, arguments.urls))
    board = Board(None, lambda: [RemoteTimeline(address, always=True) for address in addresses])
    with MetricsServer({}, arguments.host, arguments.port, board=board) as server:
        board.answer({})  # so that a process that ends before anyone looks is on the page
        print(f"The live page is at {server.page_url}", flush=True)
        threading.Event().wait()
    return 0
