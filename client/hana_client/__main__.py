"""`python -m hana_client`."""

import sys

from hana_client.cli import main

sys.exit(main())
