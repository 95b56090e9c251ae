"""Saving and loading: every backend, every way in which a file can be bad, and a kill during a save."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import hybrid
import machine
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hybrid import assert_holds, contents, extend, started

import linattn
from linattn.accuracy import relative_error
from linattn.api import files


@pytest.fixture
def path(tmp_path):
    """A good file."""
    started("numpy", 20, 3)[0].save(tmp_path / "state.safetensors")
    return tmp_path / "state.safetensors"


def rewrite(path, change=lambda manifest, tensors: None, **fields):
    """Changes a file and mends its checksum, as another program that writes the format might."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in list(file.keys())}
    manifest = json.loads(metadata["manifest"])
    change(manifest, tensors)
    text = json.dumps(manifest)
    metadata |= {"manifest": text, "sha256": files.checksum(text, tensors)} | fields
    safetensors.numpy.save_file(tensors, path, metadata)


def refused(path, cause):
    with pytest.raises(linattn.StateError, match=cause) as caught:
        linattn.load(path, "numpy")
    assert str(path) in str(caught.value)


def test_a_state_continues_on_another_backend(backend, tmp_path):
    model, sequences = started(backend, 70, 0, 5)
    model.save(tmp_path / "there")
    model = linattn.load(tmp_path / "there", "numpy")
    sequences = extend(model, "numpy", sequences, [[1], [2], [3]])
    model.save(str(tmp_path / "back"))
    loaded = linattn.load(str(tmp_path / "back"), backend)
    assert contents(loaded) == contents(model)
    loaded.rewind([9, 1, 0])
    sequences = [sequences[0][:-9], [], sequences[2]]
    assert_holds(loaded, extend(loaded, backend, sequences, [[4], [5], [6]]))
    assert sorted(os.listdir(tmp_path)) == ["back", "there"]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["linear_attention", "attention"])
def test_a_single_layer_keeps_its_class_and_type(op, dtype, tmp_path):
    state = linattn.KVCache() if op == "attention" else linattn.RecurrentState(4)
    hybrid.feed_layer(op, state, "numpy", [range(9)], dtype=dtype)
    state.save(tmp_path / "state")
    loaded = linattn.load(tmp_path / "state", "numpy")
    for each in (state, loaded):
        each.rewind(2)
        hybrid.feed_layer(op, each, "numpy", [[20]], dtype=dtype)
    assert contents(loaded) == contents(state)


def test_a_quantised_cache_stays_quantised(backend, tmp_path):
    cache, plain = linattn.KVCache("int8", "fp8"), linattn.KVCache()
    for name, each in (("cache", cache), ("plain", plain)):
        hybrid.feed_layer("attention", each, "numpy", [range(200)])
        each.save(tmp_path / name)
    assert (tmp_path / "cache").stat().st_size < 0.45 * (tmp_path / "plain").stat().st_size
    loaded = linattn.load(tmp_path / "cache", backend)
    assert contents(loaded) == contents(cache)
    loaded.save(tmp_path / "again")
    assert safetensors.numpy.load_file(tmp_path / "again")["0.k"].dtype == np.int8
    (out,) = hybrid.feed_layer("attention", loaded, backend, [[300]])
    assert relative_error(out, hybrid.feed_layer("attention", cache, "numpy", [[300]])[0]) < 1e-3


def test_unused_layers_and_their_names_are_kept(tmp_path):
    linattn.ModelState({3: linattn.RecurrentState(2), "a.b/é": linattn.KVCache("int8")}).save(
        tmp_path / "new"
    )
    loaded = linattn.load(tmp_path / "new", "numpy")
    assert list(loaded) == [3, "a.b/é"] and loaded.lengths == ()
    hybrid.feed_layer("short_conv", loaded[3], "numpy", [range(5)])
    loaded[3].rewind(2)
    assert loaded.lengths == (3,)


def test_a_convolution_of_width_one_has_nothing_to_keep(tmp_path):
    state, inputs = linattn.RecurrentState(), {"bcx": np.ones((1, 3, 6)), "conv_weight": np.ones((2, 1))}
    linattn.run("short_conv", inputs, "numpy", state=state)
    state.save(tmp_path / "state")
    assert contents(linattn.load(tmp_path / "state", "numpy")) == contents(state)


def test_missing_and_foreign_files_are_refused(tmp_path):
    refused(tmp_path / "absent", "missing")
    refused(tmp_path, "not a regular file")
    (tmp_path / "text").write_text("This is no state, however long it goes on.")
    refused(tmp_path / "text", "not a linattn state file")
    np.savez(tmp_path / "arrays.npz", k=np.ones(3))
    refused(tmp_path / "arrays.npz", "not a linattn state file")
    for metadata in (None, {"format": "pt"}):
        safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "weights", metadata)
        refused(tmp_path / "weights", "not a linattn state file")
    with pytest.raises(linattn.InputError, match="path"):
        linattn.load(None)


def test_a_truncated_file_is_refused(path):
    whole = path.read_bytes()
    for size in (0, 5, 8, 9, 100, 8 + int.from_bytes(whole[:8], "little"), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        refused(path, "truncated")


def test_no_changed_byte_goes_unnoticed(path):
    whole, good = path.read_bytes(), contents(linattn.load(path, "numpy"))
    header = 8 + int.from_bytes(whole[:8], "little")
    for at in [*range(9), *range(9, header, 3), *range(header, len(whole), 997), len(whole) - 1]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 7]) + whole[at + 1 :])
        try:
            loaded = linattn.load(path, "numpy")
        except linattn.StateError as error:
            assert at < header or "checksum" in str(error)
        else:  # JSON has several kinds of white space
            assert whole[at] == ord(" ") and contents(loaded) == good
    path.write_bytes(whole + b"more")
    refused(path, "corrupted")


def test_a_newer_file_is_refused(path):
    rewrite(path, version="3", manifest="whatever version 3 has here")
    refused(path, "version 3 is newer.*upgrade")


def test_absurd_sizes_are_refused_before_anything_is_allocated(path):
    whole, pool = path.read_bytes(), linattn.device("numpy").runtime.pool
    path.write_bytes((2**62).to_bytes(8, "little") + whole[8:])
    refused(path, "claims a size")
    header = json.dumps({"0.k": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    refused(path, "claims a size")
    path.write_bytes(whole)
    rewrite(path, lambda manifest, _: manifest["layers"][2]["tensors"]["k"].update(shape=[2**40, 1, 16]))
    refused(path, "claims the shape")
    path.write_bytes(whole)
    allocations = pool.allocations

    def only_a_long_cache(manifest, tensors):
        manifest["layers"] = manifest["layers"][2:]
        manifest["layers"][0]["about"]["lengths"] = [2**40, 3]
        kept = {f"0.{name}": tensors[f"2.{name}"] for name in "kv"}
        tensors.clear()
        tensors.update(kept)

    rewrite(path, only_a_long_cache)
    refused(path, "lengths")
    assert pool.allocations == allocations


def _places(value, place=()):
    """The place of every value within JSON data."""
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*place, key)
        yield from _places(child, (*place, key))


@pytest.mark.parametrize("bad", [None, -1, 2**40, "x", [2**40], 1.5], ids=str)
def test_a_manifest_with_any_bad_value_is_refused_or_harmless(path, bad):
    whole, good = path.read_bytes(), linattn.load(path, "numpy")
    with safetensors.safe_open(path, "numpy") as file:
        places = list(_places(json.loads(file.metadata()["manifest"])))

    def change(manifest, _):
        for key in place[:-1]:
            manifest = manifest[key]
        manifest[place[-1]] = bad

    for place in places:
        path.write_bytes(whole)
        rewrite(path, change)
        try:
            loaded = linattn.load(path, "numpy")
        except linattn.StateError:
            continue
        assert [contents(layer)[2] for layer in loaded.values()] == [contents(x)[2] for x in good.values()], (
            place
        )


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    model, _ = started("numpy", 4)
    old = path.read_bytes()
    for target in (path.parent / "absent" / "state", path.parent):
        with pytest.raises(linattn.StateError, match="cannot save"):
            model.save(target)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(linattn.StateError, match="No space left"):
        model.save(path)
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]


def test_saving_again_keeps_permissions_and_links(path):
    model, sequences = started("numpy", 4)
    path.chmod(0o640)
    (path.parent / "link").symlink_to(path)
    model.save(path.parent / "link")
    assert (path.parent / "link").is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_holds(linattn.load(path, "numpy"), sequences)


SAVING = """
import itertools, sys
import numpy as np
import linattn
caches = [linattn.KVCache(), linattn.KVCache()]
for number, cache in enumerate(caches, 1):
    k = np.full((1, 2000 + number, 8, 128), number, np.float32)
    linattn.run("kv_cache_update", {"k": k, "v": k}, "numpy", state=cache)
caches[0].save(sys.argv[1])
print(flush=True)
for cache in itertools.cycle(caches[::-1]):
    cache.save(sys.argv[1])
"""


@pytest.mark.parametrize("delay", [0, 0.01, 0.1])
def test_a_kill_during_save_leaves_a_whole_file(tmp_path, delay):
    path = tmp_path / "state"
    with subprocess.Popen(
        [sys.executable, "-c", SAVING, path], stdout=subprocess.PIPE, cwd=machine.ROOT
    ) as child:
        try:
            assert child.stdout.readline() == b"\n"
            end = time.monotonic() + 60
            while len(os.listdir(tmp_path)) < 2:  # until a temporary file shows that a save is writing
                assert child.poll() is None and time.monotonic() < end
            time.sleep(delay)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    assert all(re.fullmatch(r"state|\.state\.[0-9a-f]{12}\.tmp", name) for name in os.listdir(tmp_path))
    cache = linattn.load(path, "numpy")
    number = cache.lengths[0] - 2000
    assert number in (1, 2) and all((x == number).all() for x in cache.arrays().values())
