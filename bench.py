"""Race video loaders on your own videos and machine: python bench.py pipelines/dali.py"""

import sys

from streamflow.bench import main

if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
