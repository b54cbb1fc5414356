"""Programs import this before they compile. The compiler is registered with the device already."""

import sys

from anynpu.compiler import config

sys.modules[f"{__name__}.config"] = config
