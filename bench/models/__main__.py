import sys

from bench.models.run import main

if __name__ == "__main__":
    sys.exit(main())
