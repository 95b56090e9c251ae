"""The devices that tests run on."""

import gc
import json
import shutil
import sys

import machine
import pytest

machine.add_vulkan_drivers()


def _portable(spec):
    """The device without its features, so that kernels which it would not choose run too."""
    return machine.open_device(spec).variant(features=frozenset())


TARGETS = {
    "numpy": lambda: machine.open_device("numpy"),
    "opencl": lambda: machine.open_device("opencl"),
    "opencl-portable": lambda: _portable("opencl"),
    "vulkan": lambda: machine.open_device("vulkan"),
    "vulkan-portable": lambda: _portable("vulkan"),
    "swiftshader": lambda: machine.open_device("vulkan:swiftshader"),
    "vulkan-matrix": lambda: machine.lavapipe(matrix=True),
    "kompute": lambda: machine.open_device("kompute"),
}
_PEERS = (
    "torch",
    "transformers",
    "onnx",
    "model_files",
    "tokenizer_files",
    "predictor_files",
    "write_performance",
)
_DEAD_WORKERS = pytest.StashKey[list]()
_KOMPUTE = pytest.param("kompute", marks=pytest.mark.kompute)


def open_target(name):
    return TARGETS[name]()


def pytest_addoption(parser):
    parser.addoption("--kompute", action="store_true", help="run only the Kompute tests, which need kp")
    parser.addoption(
        "--quick", action="store_true", help="run only the tests on NumPy, and those marked quick"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "kompute: runs under --kompute, in an environment with kp and NumPy 1")
    config.addinivalue_line("markers", "quick: runs under --quick, whatever its device")


def pytest_ignore_collect(collection_path, config):
    """The Kompute environment and Python 3.10 lack the peers, so they read no test file that names one."""
    lacks_peers = config.getoption("kompute") or sys.version_info < (3, 11)
    if lacks_peers and collection_path.suffix == ".py":
        text = collection_path.read_text()
        return any(f"{verb} {peer}" in text for verb in ("import", "from") for peer in _PEERS) or None


def _is_quick(item):
    """Compiling kernels is what takes the time."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return item.get_closest_marker("quick") or params.get("backend", params.get("device")) == "numpy"


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("kompute")
    items[:] = [item for item in items if bool(item.get_closest_marker("kompute")) == wanted]
    if config.getoption("quick"):
        items[:] = filter(_is_quick, items)
    # A test of a minute or two must not be the last to start, while the other processes have nothing to do.
    items.sort(key=lambda item: item.path.parent.name not in ("check", "vendors"))


def pytest_collection_finish():
    """Tests of memory collect garbage in loops, which is slow if it has to visit all of PyTorch."""
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node, error):
    """pytest-xdist reports a worker's death only as the failure of the test that it was running, if any."""
    if error:
        node.config.stash.setdefault(_DEAD_WORKERS, []).append(f"worker {node.gateway.id} died: {error}")


def pytest_sessionfinish(session):
    has_passed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if has_passed and _DEAD_WORKERS in session.config.stash:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    for death in config.stash.get(_DEAD_WORKERS, []):
        terminalreporter.write_line(f"FAILED: {death}", red=True)


@pytest.fixture(scope="session", params=[name for name in TARGETS if name not in ("kompute", "swiftshader")])
def device(request):
    """Every family of kernels.

    Kompute and SwiftShader have none of their own, and compile slowly. The check runs each shader there.
    """
    return open_target(request.param)


@pytest.fixture(scope="session", params=["numpy", "opencl", "vulkan", _KOMPUTE])
def backend(request):
    """Every backend, as a user gets it."""
    return open_target(request.param)


@pytest.fixture(scope="session", params=["opencl", "vulkan"])
def api(request):
    """Both device APIs, as a user gets them."""
    return open_target(request.param)


@pytest.fixture
def validation(tmp_path):
    """Environment variables that turn on the validation layer with its synchronization checks."""
    layers = machine.VULKAN_TOOLS / "share/vulkan/explicit_layer.d"
    if not layers.is_dir():
        machine.missing("the validation layer is not installed")
    manifest = json.loads((layers / "VkLayer_khronos_validation.json").read_text())
    manifest["layer"]["library_path"] = str(machine.VULKAN_TOOLS / "lib" / manifest["layer"]["library_path"])
    (tmp_path / "validation.json").write_text(json.dumps(manifest))
    return {
        # The layer needs a newer C++ library than the system's, which NumPy would load first.
        "LD_PRELOAD": str(machine.VULKAN_TOOLS / "lib/libstdc++.so.6"),
        "VK_LOADER_DEBUG": "error",  # otherwise a layer that fails to load is left out in silence
        "VK_LAYER_PATH": str(tmp_path),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
    }


@pytest.fixture
def no_drivers(tmp_path):
    """Environment variables under which a new process finds no OpenCL or Vulkan driver."""
    (tmp_path / "no-drivers").mkdir()
    nowhere = str(tmp_path / "no-drivers")
    return {"OCL_ICD_VENDORS": nowhere, "VK_DRIVER_FILES": nowhere, "VK_ICD_FILENAMES": nowhere}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Changes a kernel in a copy of the checkout. New processes then import linattn from there."""
    for folder in ("linattn", "kernels", "shaders", "tools"):
        shutil.copytree(machine.ROOT / folder, tmp_path / folder)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def change(kernel, old, new, backend="opencl"):
        machine.open_device(backend)
        (path,) = tmp_path.glob(f"kernels/*/{kernel}.cl")
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))
        if backend != "opencl":
            glslang = {"GLSLANG": machine.vulkan_tool("glslang")}
            built = machine.python("tools/build_shaders.py", kernel, cwd=tmp_path, env=glslang)
            assert built.returncode == 0, built.stderr

    return change
