"""`shortlist similarity-join` for spark-submit, with the same options."""

import sys

from shortlist.cli import main

sys.exit(main(["similarity-join", *sys.argv[1:]]))
