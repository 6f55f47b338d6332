"""`python -m hana_channel`."""

import sys

from hana_channel.cli import main

sys.exit(main())
