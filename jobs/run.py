"""`shortlist run` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["run", *sys.argv[1:]]))
