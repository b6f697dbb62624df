import sys

from streamflow.bench.advice.command import main

if __name__ == "__main__":
    sys.exit(main())
