"""The `understage` command that pip installs. It becomes the program that this package carries."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    program = Path(__file__).with_name("_bin") / "understage"
    if not program.is_file():
        sys.exit(f"error: this package was built without {program}; build it with pip")
    os.execv(program, ["understage", *sys.argv[1:]])
