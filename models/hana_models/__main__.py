"""`python -m hana_models`, which is how torchrun starts training."""

import sys

from hana_models.cli import main

sys.exit(main())
