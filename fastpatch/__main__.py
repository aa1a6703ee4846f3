import sys

from fastpatch.cli.main import main

sys.exit(main())
