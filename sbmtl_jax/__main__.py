import sys

from sbmtl_jax.cli.main import main

sys.exit(main())
