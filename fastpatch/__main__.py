import os
import sys

from fastpatch_launcher.main import main

if (
    sys.argv[1:2] == ["run"] and sys.platform == "linux"
):  # It needs a process without the threads that torch has started.
    os.execv(sys.executable, [sys.executable, "-m", "fastpatch_launcher", *sys.argv[1:]])
sys.exit(main())
