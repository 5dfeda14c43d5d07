"""The same as `k2grad align`, whose code is in k2grad/cli/align.py."""

import sys

from k2grad import cli


def main(argv: list[str] | None = None) -> int:
    return cli.main(["align", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    sys.exit(main())
