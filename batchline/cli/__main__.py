"""Runs the console script as `python -m batchline.cli`, which is how services are started."""

from batchline.cli import main

if __name__ == "__main__":
    main(prog_name="batchline")
