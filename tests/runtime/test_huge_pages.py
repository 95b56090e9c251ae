"""The advice that puts a CPU device's buffers on huge pages."""

import mmap

import numpy as np
import pytest

from linattn.backends import huge_pages

pytestmark = pytest.mark.quick
MIB = 2**20


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(huge_pages, "_SETTINGS", tmp_path)
    huge_pages._are_offered.cache_clear()
    yield tmp_path
    huge_pages._are_offered.cache_clear()


@pytest.mark.parametrize(
    ("enabled", "page", "nbytes", "expected"),
    [
        ("always [madvise] never", 2 * MIB, MIB, True),
        ("always [madvise] never", 2 * MIB, 4096, False),
        ("always madvise [never]", 2 * MIB, MIB, False),
        ("[always] madvise never", 512 * MIB, MIB, False),
    ],
)
def test_the_systems_settings_are_followed(settings, enabled, page, nbytes, expected):
    (settings / "enabled").write_text(enabled)
    (settings / "hpage_pmd_size").write_text(f"{page}\n")
    assert huge_pages.would_help(nbytes) == expected


def test_a_system_without_them_is_not_asked(settings):
    assert not huge_pages.would_help(64 * MIB)


@pytest.mark.parametrize("nbytes", [MIB, 3 * MIB, 9 * MIB])
def test_no_byte_changes_in_a_buffer_or_beside_it(nbytes):
    if not huge_pages.would_help(nbytes):
        pytest.skip("this system has no huge pages")
    memory = np.frombuffer(mmap.mmap(-1, 16 * MIB, access=mmap.ACCESS_COPY), np.uint32)
    memory[:] = np.arange(memory.size)
    huge_pages.request(memory.ctypes.data + 3 * MIB + 128, nbytes)
    np.testing.assert_array_equal(memory, np.arange(memory.size))
