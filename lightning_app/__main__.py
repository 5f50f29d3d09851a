"""``python -m lightning_app``, which is also the form that torchrun takes."""

import sys

from lightning_app.cli import main

if __name__ == "__main__":
    sys.exit(main())
