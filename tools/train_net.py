#!/usr/bin/env python
"""Train or evaluate a recipe, with Detectron2's flags. The same as ``svdfsod train``."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # works with no install
    from svdfsod.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
