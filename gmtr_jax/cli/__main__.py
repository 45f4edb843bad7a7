"""`python -m gmtr_jax.cli` is the `gmtr` command."""

import sys

from gmtr_jax.cli import main

sys.exit(main())
