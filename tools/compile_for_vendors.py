#!/usr/bin/env python3
"""Compiles the kernels that real models launch on other vendors' GPUs. Start it through tools/vendors.

For each target and kernel it prints the most registers, the most spills and the least occupancy among its
forms. Exits with 1 if one does not compile or, with --strict, spills.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))


class Target(NamedTuple):
    compiler: str
    chip: str
    units: str
    shim: str = ""
    driver: str = ""
    variable: str = "UNUSED"  # that names the chip to the shim


_AMD = ("VGPRs, spilled VGPRs, subgroups on a SIMD", "amdgpu", "radeon", "AMDGPU_GPU_ID")
TARGETS = {
    "vega": Target("mesa", "renoir", *_AMD),
    "rdna2": Target("mesa", "navi21", *_AMD),
    "rdna3": Target("mesa", "navi31", *_AMD),
    "rdna4": Target("mesa", "gfx1201", *_AMD),
    "xe": Target("intel", "tgllp", "registers, spilled bytes of a thread, threads on an execution unit"),
    "xe2": Target("intel", "bmg", "registers, spilled bytes of a thread, threads on an execution unit"),
    "adreno": Target(
        "mesa", "740", "registers, stores to private memory, waves", "freedreno", "freedreno", "FD_GPU_ID"
    ),
    "apple": Target("mesa", "m1", "16-bit registers, spills, threads", "asahi", "asahi"),
    "metal": Target("metal", "m1", "SPIRV-Cross says none of these"),
}


def _compile_here(target: Target, root: Path, options: dict[str, Any]) -> dict[str, Any]:
    from compilers import models

    from linattn.errors import Error

    compiler: Any
    if target.compiler == "mesa":
        from compilers.mesa import Mesa

        compiler = Mesa(target.chip)
    elif target.compiler == "intel":
        from compilers.intel import Intel

        compiler = Intel(root, target.chip)
    else:
        from compilers.metal import Metal

        compiler = Metal(root)
    device = compiler.device.variant(
        {name: int(value) for name, value in (x.split("=") for x in options["set"])}
    )
    planned = (
        launch
        for name in options["model"] or [*models.MODELS, *models.LAYERS]
        for launch in models.launches(name, device)
    )
    forms = {
        (x.kernel, x.constants, x.features): x
        for x in planned
        if x.kernel.name in (options["kernel"] or [x.kernel.name])
    }
    records = []
    for launch in forms.values():
        constants = dict(zip(launch.kernel.all_constants, launch.constants, strict=True))
        record = {"kernel": launch.kernel.name, "constants": constants}
        try:
            records.append(record | compiler.compile(launch)._asdict())
        except Error as error:
            records.append(record | {"failure": str(error)})
    return {"device": f"{device.name}, {device.info.driver}", "forms": records}


def _compile_apart(name: str, root: Path) -> dict[str, Any]:
    """In a process of its own, which for Mesa runs under the compilers' C library and with a shim."""
    from compilers.usage import under

    target, command = TARGETS[name], [sys.executable, *sys.argv, "--here", name]
    env = os.environ | {"MESA_SHADER_CACHE_DISABLE": "true", target.variable: target.chip}
    if target.shim:
        env |= dict.fromkeys(
            ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), f"{root}/usr/share/vulkan/icd.d/{target.driver}_icd.json"
        )
        command = [
            *under(root),
            "--preload",
            f"lib{target.shim}_noop_drm_shim.so",
            "--argv0",
            sys.executable,
            *command,
        ]
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        return {
            "device": "",
            "forms": [{"kernel": "all", "failure": f"status {done.returncode}: {done.stderr[-2000:]}"}],
        }
    return json.loads(done.stdout.splitlines()[-1])


def _lines(name: str, found: dict[str, Any]) -> str:
    lines = [f"{name}: {found['device']}", f"  {'kernel':<26}{'forms':>6}  {TARGETS[name].units}"]
    for kernel in sorted({form["kernel"] for form in found["forms"]}):
        forms = [form for form in found["forms"] if form["kernel"] == kernel]
        figures = (
            best((form[key] for form in forms if form.get(key) is not None), default="-")
            for key, best in (("registers", max), ("spills", max), ("occupancy", min))
        )
        lines.append(f"  {kernel:<26}{len(forms):>6}" + "".join(f"{figure:>8}" for figure in figures))
        lines += dict.fromkeys(f"    FAILED: {form['failure']}" for form in forms if "failure" in form)
    return "\n".join(lines)


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("targets", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option(
    "--root", type=click.Path(file_okay=False, path_type=Path), required=True, help="Of the compilers."
)
@click.option("--model", multiple=True, metavar="NAME", help="Only this one of tools/compilers/models.py.")
@click.option("--kernel", multiple=True, metavar="NAME", help="Only this kernel.")
@click.option("--set", multiple=True, metavar="NAME=VALUE", help="A tuning parameter's value.")
@click.option("--strict", is_flag=True, help="Count a spill as a failure.")
@click.option("--json", is_flag=True, help="Print each form with its constants instead.")
@click.option("--here", hidden=True)
def main(targets: tuple[str, ...], root: Path, here: str | None, **options: Any) -> None:
    if here:
        return click.echo(json.dumps(_compile_here(TARGETS[here], root, options)))
    names, found = targets or tuple(TARGETS), {}
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        for name, own in zip(names, workers.map(lambda name: _compile_apart(name, root), names), strict=True):
            found[name] = own
            if not options["json"]:
                click.echo(_lines(name, own))
    if options["json"]:
        click.echo(json.dumps(found))
    forms = [form for own in found.values() for form in own["forms"]]
    sys.exit(any("failure" in form or (options["strict"] and form["spills"]) for form in forms))


if __name__ == "__main__":
    main()
