"""The subcommands of `python -m kgen`, a module each, and how every command ends."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Callable

from kgen.errors import KgenError


def exit_status(run: Callable[[Namespace], int], args: Namespace) -> int:
    """Run a command. What the user can mend is one line, not a traceback."""
    try:
        return run(args)
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KgenError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
