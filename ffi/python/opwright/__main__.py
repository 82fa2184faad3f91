"""The command ``opwright``: ``generate``, and the subcommands of a bundle's program."""

import signal
import sys

from . import _generate, _native


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["help"] and arguments[1:2] == ["generate"]:
        arguments = ["generate", "--help"]
    if arguments[:1] == ["generate"]:
        return _generate.main(arguments[1:])
    # Python's own handler would not run until the subcommand had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["opwright", *arguments])


if __name__ == "__main__":
    sys.exit(main())
