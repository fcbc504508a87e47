import sys

from bench.operators.run import main

if __name__ == "__main__":
    sys.exit(main())
