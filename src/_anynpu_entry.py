"""anynpu's entry points. They stand outside the package because importing it registers npu."""

import os
import sys


def autoload() -> None:
    """Called at the end of `import torch`, in every program, so it waits to be asked."""
    if os.environ.get("ANYNPU_ENGINE"):
        import anynpu  # noqa: F401


def main() -> None:
    """The `anynpu` command, which must start even where the device cannot."""
    chosen = os.environ.get("ANYNPU_ENGINE")
    os.environ["ANYNPU_ENGINE"] = "off"
    from anynpu import cli

    if chosen is None:
        del os.environ["ANYNPU_ENGINE"]
    else:
        os.environ["ANYNPU_ENGINE"] = chosen
    sys.exit(cli.main())
