"""`python -m hana_server`."""

import sys

from hana_server.cli import main

sys.exit(main())
