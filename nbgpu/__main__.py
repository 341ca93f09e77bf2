"""`python -m nbgpu` checks that nbgpu works on this machine."""

import argparse
import sys

from nbgpu._check.runner import check


def main() -> int:
    argparse.ArgumentParser(
        prog="python -m nbgpu",
        description="Try every GPU, the routes between them, a collective, an interrupt and a replacement, "
        "and print a report to paste into a bug report. The exit status is 1 if a step fails.",
    ).parse_args()
    try:
        return 0 if check() else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
