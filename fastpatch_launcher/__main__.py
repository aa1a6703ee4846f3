import sys

from fastpatch_launcher.main import main

sys.exit(main())
