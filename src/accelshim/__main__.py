"""`python -m accelshim`, which is the form that `accelerate launch -m` and `torchrun -m` take."""

import sys

from accelshim.cli import main

sys.exit(main())
