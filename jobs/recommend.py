"""`shortlist recommend` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["recommend", *sys.argv[1:]]))
