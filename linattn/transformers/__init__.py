"""Runs the token mixers of a `transformers` model on linattn. docs/models.md is the manual."""

from linattn.errors import BackendError

try:
    from linattn.transformers.cache import DeviceCache
    from linattn.transformers.patching import patch, unpatch
except ImportError as missing:
    raise BackendError(
        f"linattn.transformers needs PyTorch and transformers 5.27 ({missing}): "
        "install linattn with its extra `transformers`"
    ) from missing

__all__ = ["DeviceCache", "patch", "unpatch"]
