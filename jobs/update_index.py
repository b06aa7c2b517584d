"""`shortlist update-index` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["update-index", *sys.argv[1:]]))
