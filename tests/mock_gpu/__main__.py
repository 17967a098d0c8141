"""usage: python -m tests.mock_gpu FOLDER COMMAND...

Runs COMMAND on the mock GPU, with its logs in FOLDER.
"""

import os
import sys

from tests.mock_gpu.library import environment
from tests.support.ranks import LOOPBACK

if len(sys.argv) < 3:
    sys.exit(__doc__)
folder, *command = sys.argv[1:]
os.execvpe(command[0], command, {**LOOPBACK, **os.environ, **environment(folder)})
