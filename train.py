"""Train a model: `python train.py +experiment=llama_pp4`. The same as `pipeloom train`."""

import sys

from pipeloom.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
