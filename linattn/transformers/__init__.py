"""Runs the attention, gated-delta and short-convolution layers of a `transformers` model on a device.

`patch(model)` moves them there and `unpatch(model)` back. `DeviceCache` is a patched model's cache.
Importing this package raises `BackendError` without the extra `transformers`.
"""

from linattn.errors import BackendError

try:
    import torch  # noqa: F401 - without it transformers imports, and only warns
    from transformers.utils.versions import require_version

    require_version("transformers>=5.27")

    from linattn.transformers.cache import DeviceCache
    from linattn.transformers.patching import patch, unpatch
except ImportError as missing:
    raise BackendError(
        f"linattn.transformers needs PyTorch and transformers 5.27 ({missing}): "
        "install linattn with its extra `transformers`, as `pip install '.[transformers]'` in a checkout"
    ) from missing

__all__ = ["DeviceCache", "patch", "unpatch"]
