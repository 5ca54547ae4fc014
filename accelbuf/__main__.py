"""`python -m accelbuf check`."""

import argparse
import sys

from accelbuf.selftest.check import check

parser = argparse.ArgumentParser("python -m accelbuf")
parser.add_argument("command", choices=["check"], help="test the devices, for a bug report")
parser.parse_args()
sys.exit(0 if check() else 1)
