"""python -m tests.simulated_gpu COMMAND...: what scripts/simulated-gpu runs."""

import os
import sys

from tests.simulated_gpu.build import Unavailable, environment

try:
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
except Unavailable as error:
    print(f"There are no simulated GPUs here: {error}", file=sys.stderr)
    sys.exit(2)
