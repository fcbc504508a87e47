"""`python -m vendorfuse`."""

import sys

from vendorfuse.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
