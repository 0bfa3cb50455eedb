import os
import sys

# A file in the working folder is the user's, and must not stand in for a module that we import.
if os.path.exists(sys.path[0]) and os.path.samefile(sys.path[0], "."):
    del sys.path[0]

from muster.cli import main

sys.exit(main())
