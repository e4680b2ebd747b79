"""`lipmargin train`, from a checkout: python train.py --config=configs/cifar10.py --workdir=DIR"""

import sys

from lipmargin.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
