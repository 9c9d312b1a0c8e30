"""The entry point of `ds-gradfix`. Importing ds_gradfix reads the environment, whose mistakes deserve no traceback."""

import sys

from . import load


def main() -> int:
    try:
        cli = load("ds_gradfix.cli")
    except ValueError as error:  # SettingsError, which cannot be imported before its package
        print(f"ds-gradfix: {error}", file=sys.stderr)
        return 2
    return cli.main()
