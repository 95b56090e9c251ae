"""Every example runs from an installed wheel, and so does every Python block of the manual."""

import re
import shutil
import textwrap

import machine
import pytest

EXAMPLES = sorted(path.name for path in machine.ROOT.glob("examples/*.py"))
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (machine.ROOT / "README.md", *sorted(machine.ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def check_chat(output):
    assert re.findall(r"is (\w+)\.", output) == ["Paris", "Madrid", "Rome", "Tokyo"]
    counts = [tuple(map(int, pair)) for pair in re.findall(r"reused (\d+) of (\d+)", output)]
    (reused, length), longest = counts[-1], counts[-2][1]
    assert 0.8 * length < reused < length < longest


def check_decode_loop(output):
    assert "lengths (64,)" in output
    assert float(output.split()[-1]) < 2e-5


def check_serve(output):
    answers = re.findall(r"(\w): .* is (\w+)\. \[(\d+) tokens reused", output)
    assert [city for _, city, _ in sorted(answers, key=lambda answer: answer[0])] == [
        *("Paris", "Madrid", "Rome", "Tokyo", "Berlin", "Moscow", "London")
    ]
    reused = sorted(int(count) for *_, count in answers)
    assert reused[0] == 0 and reused[1] > 30 and reused[4] > 50


def check_own_family(output):
    assert re.findall(r"(?:\d+, ){7}\d+\] \[(\d+) tokens reused", output) == ["0", "40"]


def check_fine_tune(output):
    losses = [[float(word) for word in line.split()[1:]] for line in output.splitlines()[1:]]
    assert all(abs(patched - unpatched) < 1e-3 for patched, unpatched in losses)
    assert losses[-1][0] < 0.7 * losses[0][0]


CHECKS = {
    "fine_tune.py": check_fine_tune,
    "own_family.py": check_own_family,
    "chat.py": check_chat,
    "decode_loop.py": check_decode_loop,
    "serve.py": check_serve,
}


def succeed(*arguments, env=None, **options):
    """With more threads, PyTorch is many times slower beside other tests."""
    result = machine.python(*arguments, env={"OMP_NUM_THREADS": "1"} | (env or {}), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("name", "absent", "extra"),
    [("fine_tune.py", "torch", "extra `transformers`"), ("serve.py", "gguf", "linattn[models]")],
)
def test_an_example_names_the_extra_that_it_lacks(name, absent, extra):
    hide = f"import runpy, sys; sys.modules[{absent!r}] = None"
    script = f"{hide}; runpy.run_path('examples/{name}', run_name='__main__')"
    assert extra in machine.python("-c", script).stderr.splitlines()[-1]


def test_the_examples_run_from_a_wheel_outside_the_checkout(tmp_path):
    machine.open_device("opencl")
    succeed("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    outside = {"env": {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    succeed("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, **outside)
    assert succeed("-c", "import linattn; print(linattn.__file__)", **outside).startswith(str(site))
    for name in EXAMPLES:
        CHECKS[name](succeed(shutil.copy(machine.ROOT / "examples" / name, tmp_path), "opencl", **outside))
    check_decode_loop(succeed("decode_loop.py", **outside))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_of_a_page_run(page, tmp_path):
    """They run as one script, in which each line has the number that it has on the page."""
    text, script = page.read_text(), ""
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    path = tmp_path / f"{page.stem}_md.py"
    path.write_text(script)
    succeed(path, cwd=tmp_path)
