import os
import sys

from fastpatch_launcher.main import main

# `run` needs a process without the threads that torch has started.
if sys.argv[1:2] == ["run"] and sys.platform == "linux":
    os.execv(sys.executable, [sys.executable, "-m", "fastpatch_launcher", *sys.argv[1:]])
sys.exit(main())
