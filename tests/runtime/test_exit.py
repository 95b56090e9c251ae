"""A process ends cleanly, whatever its devices and daemon threads are doing."""

import machine

WORK_QUEUED = """
import sys, numpy as np, linattn
x = linattn.asarray(np.ones((1, 99999, 2, 16)), sys.argv[1])
for _ in range(8):
    linattn.run("l2_norm", dict(x=x))
"""


def test_a_process_may_end_with_work_queued(api):
    done = machine.python("-c", WORK_QUEUED, api.spec)
    assert (done.returncode, done.stderr) == (0, "")


# `atexit` drops its handlers in the order of their registration, so this one goes after linattn's.
STATUS_AT_THE_END = """
import atexit, numpy as np, pyopencl as cl, linattn
class Last:
    def __del__(self):
        print(last.command_execution_status == cl.command_execution_status.COMPLETE)
atexit.register(id, Last())
x = linattn.asarray(np.ones((1, 99999, 2, 16)), "opencl")
for _ in range(50):
    linattn.run("l2_norm", dict(x=x))
last = cl.enqueue_marker(x.device.runtime.driver.queue)
"""


def test_opencl_work_ends_before_the_process_does():
    machine.open_device("opencl")
    done = machine.python("-c", STATUS_AT_THE_END)
    assert (done.returncode, done.stdout) == (0, "True\n")


BUSY_DAEMONS = """
import atexit, sys, threading, time

def last_request():
    served.clear()
    print(served.wait(300), flush=True)
    time.sleep(0.05)  # until the next call is under way

atexit.register(last_request)  # before linattn is imported, so it runs after any handler of linattn's
import numpy as np, linattn

class Lingering:
    def __del__(self, sleep=time.sleep):  # so that a driver's call returns while the interpreter shuts down
        sleep(0.2)

def serve():
    while True:
        linattn.run("l2_norm", dict(x=x), sys.argv[1])
        served.set()

served, sys.lingering, x = threading.Event(), Lingering(), np.ones((1, 99999, 2, 16), np.float32)
for _ in range(2):
    threading.Thread(target=serve, daemon=True).start()
served.wait()
"""


def test_a_process_may_end_while_daemon_threads_are_in_a_driver(api):
    done = machine.python("-c", BUSY_DAEMONS, api.spec)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
