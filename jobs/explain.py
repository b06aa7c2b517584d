"""`shortlist explain` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["explain", *sys.argv[1:]]))
