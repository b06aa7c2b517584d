"""`shortlist evaluate` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["evaluate", *sys.argv[1:]]))
