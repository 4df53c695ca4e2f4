"""`fusec bench`, which times the suites when it is given no chain."""

import sys

from fusec.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
