"""`shortlist similar-items` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["similar-items", *sys.argv[1:]]))
