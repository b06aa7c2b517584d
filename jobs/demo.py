"""`shortlist demo` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["demo", *sys.argv[1:]]))
