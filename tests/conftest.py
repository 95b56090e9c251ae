"""The devices that tests run on."""

import os

import pytest

import linattn

# Each is a backend and the capabilities to take away from it, so that kernels which a CPU would
# not choose run too.
TARGETS = {
    "numpy": ("numpy", {}),
    "opencl": ("opencl", {}),
    "opencl-portable": ("opencl", {"features": frozenset()}),
    "vulkan": ("vulkan", {}),
    "vulkan-portable": ("vulkan", {"features": frozenset()}),
}


def open_target(name):
    spec, caps = TARGETS[name]
    try:
        device = linattn.device(spec)
    except linattn.BackendError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return device.variant(**caps) if caps else device


@pytest.fixture(scope="session", params=TARGETS)
def device(request):
    """Every backend with every family of kernels."""
    return open_target(request.param)


@pytest.fixture(scope="session", params=["numpy", "opencl", "vulkan"])
def backend(request):
    """Every backend, as a user gets it."""
    return open_target(request.param)


@pytest.fixture(scope="session", params=["opencl", "vulkan"])
def api(request):
    """Both device APIs, as a user gets them."""
    return open_target(request.param)
