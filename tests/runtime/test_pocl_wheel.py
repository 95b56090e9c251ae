import os
import subprocess

import machine

ON_AN_UNKNOWN_CPU = """
import numpy as np, pyopencl as cl, linattn
from linattn.backends.pocl_wheel import cpu_name
device = cl.get_platforms()[0].get_devices()[0]
assert f"-gnu-{cpu_name(device).value.decode()}" in device.version
cpu_name(device).value = b"generic"
print(*linattn.run("l2_norm", {"x": np.float32([[[[3, 4]]]])}, backend="opencl")["out"].ravel().round(3))
"""


def test_the_wheel_compiles_on_a_cpu_that_its_llvm_does_not_know(tmp_path):
    python = machine.ROOT / ".venv-check/bin/python"
    if not any(python.parent.parent.glob("lib/*/site-packages/pocl_binary_distribution")):
        machine.missing("tools/check has not installed the extra `cpu`")
    env = os.environ | dict.fromkeys(("OCL_ICD_VENDORS", "POCL_CACHE_DIR"), str(tmp_path))
    done = subprocess.run([python, "-c", ON_AN_UNKNOWN_CPU], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["0.6", "0.8"], done.stderr
