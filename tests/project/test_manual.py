"""The manual's links lead somewhere, and the flags that it gives to llama.cpp's users exist."""

import re

import machine
import pytest

from linattn.cli import bench, check, generate, serve

pytestmark = pytest.mark.quick

PAGES = [*machine.ROOT.glob("*.md"), *machine.ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_its_file_and_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[(\S+)\]\(docs/", prose(machine.ROOT / "README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in machine.ROOT.glob("docs/*.md"))


def test_the_flags_for_users_of_llama_cpp_exist():
    known = {
        flag for command in (bench, check, generate, serve) for x in command.main.params for flag in x.opts
    }
    named = set()
    for row in prose(machine.ROOT / "docs/llama-cpp.md").splitlines():
        if row.count("|") == 4:
            theirs, _, ours = row.split("|")[1:4]
            named |= set(re.findall(r"`(--[\w-]+)", theirs if "the same flags" in ours else ours))
    assert len(named) > 20 and named - known == {"--repeat-last-n"}
