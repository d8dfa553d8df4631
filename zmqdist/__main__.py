"""`python -m zmqdist`."""

import sys

from zmqdist.cli import main

sys.exit(main())
