"""`shortlist build-index` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["build-index", *sys.argv[1:]]))
