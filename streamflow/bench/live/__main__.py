import sys

from streamflow.bench.live.command import main

sys.exit(main())
