"""Questions about the toolkit."""

from anynpu.device.utils import get_cann_version

__all__ = ["get_cann_version"]
