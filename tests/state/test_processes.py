"""States and devices across `os.fork`, and the memory that saving takes. Each runs in a new process."""

import machine

BOTH_APPEND = """
import os, sys
import hybrid, linattn

cache = linattn.KVCache(memory_limit=0, spill_dir=sys.argv[1])
model = linattn.ModelState({"kv": cache})
start = hybrid.extend(model, "numpy", [], [range(200)])
waiting, go = os.pipe()
child = os.fork()
if not child:
    os.read(waiting, 1)
own = hybrid.extend(model, "numpy", start, [range(1000, 1200) if child else range(2000, 2200)])
if child:
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
hybrid.assert_holds(model, own)
"""


def test_both_sides_of_a_fork_keep_their_spilled_keys(tmp_path):
    done = machine.python("-c", BOTH_APPEND, tmp_path, cwd=machine.ROOT / "tests")
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.iterdir())


FORKED_CHILD = """
import multiprocessing, sys
import numpy as np, linattn

def normalise(backend=sys.argv[1]):
    try:
        print(linattn.run("l2_norm", {"x": np.ones((1, 1, 1, 4))}, backend)["out"].round(3).sum(), flush=True)
    except linattn.BackendError as error:
        print(error, flush=True)

for first in (linattn.devices, normalise):
    first()
    for backend in (sys.argv[1], "numpy"):
        child = multiprocessing.get_context("fork").Process(target=normalise, args=[backend], daemon=True)
        child.start()
        child.join(60)
"""


def test_a_forked_child_is_told_to_use_spawn(api):
    listed, host, parent, used, again = machine.python("-c", FORKED_CHILD, api.spec).stdout.splitlines()
    assert "spawn" in listed and "spawn" in used
    assert host == parent == again == "2.0"


LARGE_SAVE = """
import resource, sys
import numpy as np, linattn

cache = linattn.KVCache(memory_limit=2**24, spill_dir=sys.argv[1])
block = np.ones((1, 256, 8, 128), np.float32)
for _ in range(160):
    linattn.run("kv_cache_update", {"k": block, "v": block}, "numpy", state=cache)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
cache.save(sys.argv[1] + "/cache")
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_saving_a_spilled_cache_takes_little_memory(tmp_path):
    done = machine.python("-c", LARGE_SAVE, tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "cache").stat().st_size > 320 * 2**20
    assert int(done.stdout) < 16 * 2**10  # KiB
    (tmp_path / "cache").unlink()
