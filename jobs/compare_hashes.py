"""`shortlist compare-hashes` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["compare-hashes", *sys.argv[1:]]))
