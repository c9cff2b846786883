"""`python -m kgen`: try kgen, look at its surroundings, and look after its cache."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from kgen import __version__
from kgen.commands import cache, demo, exit_status, info, report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m kgen", epilog="To compile ahead of time, see python -m kgen.prebuild --help."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"demo": demo, "info": info, "report": report, "cache": cache}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return exit_status(args.run, args)


if __name__ == "__main__":
    sys.exit(main())
