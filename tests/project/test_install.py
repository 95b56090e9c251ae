"""An installed linattn carries its kernels, and runs with no checkout in reach."""

import json
import re
import shutil
import subprocess
import zipfile

import machine
import pytest

# The dependencies and the build backend are those of this environment, so nothing is downloaded.
PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target")
READ_EVERY_KERNEL = """
from linattn.runtime import sources
assert all([sources.expand(path) for path in sources.SOURCES.values()])
print(sources.ROOT)
"""


def check_installed(requirement, folder):
    machine.open_device("opencl"), machine.open_device("vulkan")
    site = folder / "site"
    installing = machine.python(*PIP_INSTALL, site, requirement, cwd=folder)
    assert installing.returncode == 0, installing.stderr
    outside = {"env": {"PYTHONPATH": str(site)}, "cwd": folder}

    root = machine.python("-c", READ_EVERY_KERNEL, **outside)
    assert root.stdout.startswith(str(site)), root.stderr
    arguments = ["--backend", "opencl", "--backend", "vulkan", "--op", "short_conv", "--json"]
    checking = machine.python(site / "bin/linattn-check", *arguments, **outside)
    assert checking.returncode == 0, checking.stdout + checking.stderr
    assert len({result["device"] for result in json.loads(checking.stdout)["results"]}) == 2
    assert machine.python(site / "bin/linattn-bench", "--help", **outside).returncode == 0


@pytest.fixture
def source(tmp_path):
    """A copy of what the package is built from."""
    copy = tmp_path / "source"
    for folder in ("linattn", "kernels", "shaders"):
        shutil.copytree(machine.ROOT / folder, copy / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(machine.ROOT / file, copy)
    return copy


def test_a_wheel_built_from_the_sdist_runs(source, tmp_path):
    building = machine.python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    assert building.returncode == 0, building.stdout + building.stderr
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    needed = ("kernels/**/*.*", "shaders/spirv/*.spv")
    files = {
        f"linattn/_data/{path.relative_to(machine.ROOT)}"
        for glob in needed
        for path in machine.ROOT.glob(glob)
    }
    files |= {str(path.relative_to(machine.ROOT)) for path in machine.ROOT.glob("linattn/**/*.json")}
    with zipfile.ZipFile(wheel) as archive:
        assert files | {"linattn/py.typed"} <= set(archive.namelist())
        (metadata,) = (
            archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA")
        )
    plain = set(re.findall(r"^Requires-Dist: ([\w-]+)(?!.*extra ==)", metadata, re.MULTILINE))
    assert plain == {"click", "ml-dtypes", "numpy", "pyopencl", "rich", "safetensors", "vulkan"}
    check_installed(wheel, tmp_path)


def test_an_install_from_a_git_url_runs(source, tmp_path):
    git = [machine.tool("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    check_installed(f"git+{source.as_uri()}", tmp_path)
