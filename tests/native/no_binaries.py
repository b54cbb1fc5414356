"""Imported first, this makes a process need a compiler even if a binary wheel is installed."""

from pathlib import Path

import wrapt


@wrapt.when_imported("anynpu.native.prebuilt")
def _hide(prebuilt):
    prebuilt.FOLDER = Path(__file__).with_name("no such folder")
