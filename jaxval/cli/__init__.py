"""The `jaxval` command."""

import sys

from jaxval.core.errors import UsageError


def main() -> None:
    from jaxval.cli.app import app

    try:
        app(prog_name="jaxval")
    except (UsageError, OSError) as error:
        print(f"jaxval: error: {error}", file=sys.stderr)
        sys.exit(2)
