"""`linattn-check`: does this machine's driver agree with the reference?"""

from __future__ import annotations

from typing import Any

import click

from linattn.check import report as printing
from linattn.check import supervisor
from linattn.cli.options import FiniteRange, assignments
from linattn.operators.base import OPS


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--backend", "specs", multiple=True, metavar="SPEC", help="A device to check. Default: all.")
@click.option(
    "--op", "ops", multiple=True, type=click.Choice(list(OPS)), metavar="NAME", help="An op to check."
)
@click.option("--case", "cases", multiple=True, metavar="NAME", help="A case to run, as the report names it.")
@click.option("--list", "listing", is_flag=True, help="Show the devices, or what to install.")
@click.option("--full", is_flag=True, help="Add long and awkward shapes, and every tuning value.")
@click.option("--model", metavar="SOURCE", help="Check a model, op by op. Default device: the best.")
@click.option("--inputs", metavar="FILE", help="Check on the arrays of a .npz or .safetensors file.")
@click.option(
    "--param",
    "params",
    multiple=True,
    callback=assignments,
    metavar="NAME=VALUE",
    help="For --inputs or --model.",
)
@click.option("--timeout", type=FiniteRange(0, 1e6, min_open=True), metavar="SECONDS", help="For one case.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, with driver versions.")
def main(specs: tuple[str, ...], listing: bool, timeout: float | None, as_json: bool, **chosen: Any) -> None:
    """Runs every op, stage and kernel on every device and compares it with a float64 reference.

    Exits with 0 if all agree, 1 on a mismatch and 2 if something could not run.
    """
    selection = supervisor.Selection(**chosen)
    if selection.model is not None and (
        selection.inputs or selection.ops or selection.cases or selection.full
    ):
        raise click.UsageError(
            "--model checks every op of the model, so it takes no --inputs, --op, --case or --full"
        )
    if selection.params and not (selection.inputs or selection.model):
        raise click.UsageError("--param needs --inputs or --model")
    specs = specs or (("auto",) if selection.model else ())
    timeout = timeout or (
        600 if selection.full or selection.inputs or selection.cases or selection.model else 120
    )
    report = supervisor.survey_for(selection, specs, timeout)
    if listing:
        supervisor.describe(report, timeout)
    else:
        if all(device["backend"] == "numpy" for device in report.devices):
            report.problems += report.absent.values()
        for device in report.devices:
            with printing.progress(device) as advance:
                results = supervisor.check(report, device, selection, timeout, advance)
            if not as_json:
                printing.print_results(device, results)
    if as_json:
        click.echo(printing.as_json(report))
    elif listing:
        printing.print_devices(report)
    else:
        printing.print_summary(report)
    raise SystemExit(report.exit_code)


if __name__ == "__main__":
    main(prog_name="linattn-check")
