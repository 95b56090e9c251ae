"""`linattn-bench`: times the layers on each device, and tunes them for it."""

from __future__ import annotations

import datetime
import json
import sys
from collections.abc import Sequence
from typing import Any

import click

import linattn
from linattn.bench import catalogue, limits, results, steps
from linattn.bench.tuner import Trial, Tuner
from linattn.bench.workloads import Workload
from linattn.cli.options import Bytes, FiniteRange
from linattn.runtime import tuning
from linattn.runtime.selection import model_device

_OF_LOADING = ("dtype", "quantize", "device_memory")
_HEADER = f"{'workload':<26}{'device ms':>10}{'call ms':>10}{'GB/s':>9}{'GFLOP/s':>10}  {'of limit':<17}shape"


class _Report:
    """What `--json` prints. Without it, each part is printed as it comes."""

    def __init__(self, is_silent: bool) -> None:
        self._is_silent = is_silent
        self.fields: dict[str, Any] = {"ok": True, "noisy": False, "date": datetime.date.today().isoformat()}
        self.fields |= {"devices": [], "results": []}

    def say(self, text: str, noise: Sequence[str] = ()) -> None:
        self.fields["noisy"] |= bool(noise)
        if not self._is_silent:
            click.echo(text + "".join(f"\n  NOISY {reason}" for reason in noise))

    def add_device(self, device: linattn.Device) -> dict[str, Any]:
        self.say(f"{device.spec}: {device.name}, {device.info.driver}")
        about = {
            "device": device.spec,
            "name": device.name,
            "kind": device.kind,
            "driver": device.info.driver,
        }
        self.fields["devices"].append(about)
        return about

    def add_limits(self, device: linattn.Device) -> limits.Limits:
        """Measures those of the last device added."""
        found, about = limits.measure(device), self.fields["devices"][-1]
        about |= {"copy_gb_per_s": found.copy / 1e9, "fma_gflop_per_s": found.fma / 1e9}
        about |= {"matrix_gflop_per_s": found.matrix and found.matrix / 1e9, "noise": found.noise}
        line = f"limits: copy {found.copy / 1e9:.1f} GB/s, float32 {found.fma / 1e9:.1f} GFLOP/s"
        matrix = f", matrix units {found.matrix / 1e9:.1f} GFLOP/s" if found.matrix else ""
        self.say(line + matrix, found.noise)
        return found

    def add_result(self, result: dict[str, Any], text: str) -> None:
        self.fields["results"].append(result)
        self.fields["ok"] &= result["ok"]
        self.say(text, result.get("noise", ()))


def _devices(specs: Sequence[str]) -> list[linattn.Device]:
    if specs:
        return list(dict.fromkeys(linattn.device(spec) for spec in specs))
    found = [info for info in linattn.devices() if info.backend in ("opencl", "vulkan")]
    return [linattn.device(info) for info in found] or [linattn.device("numpy")]


def _settings(assignments: Sequence[str]) -> dict[str, int]:
    values = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        if name not in tuning.KNOBS:
            raise linattn.InputError(f"--set names {name!r}; expected one of {', '.join(tuning.KNOBS)}")
        allowed = sorted({*tuning.KNOBS[name].candidates, tuning.KNOBS[name].default})
        if value not in map(str, allowed):
            raise linattn.InputError(f"--set gives {name} the value {value!r}; expected one of {allowed}")
        values[name] = int(value)
    return values


def _line(result: dict[str, Any]) -> str:
    if not result["ok"]:
        return f"{result['workload']:<26}FAILED: {result['failure']}"
    line = (
        "{workload:<26}{device_ms:>10.4f}{call_ms:>10.4f}{gb_per_s:>9.2f}{gflop_per_s:>10.2f}"
        "  {share:>4.0%} {bound:<12}{shape}".format(**result)
    )
    return line + "".join(f"\n  {name:<32}{ms:>10.4f}" for name, ms in result.get("kernels_ms", {}).items())


def _tune(
    device: linattn.Device, workloads: dict[str, Workload], seconds: float, report: _Report
) -> dict[str, Any]:
    trials, say = [], report.say

    def note(trial: Trial) -> None:
        trials.append(trial._asdict())
        ratio = "" if trial.ratio is None else f"{trial.ratio:.2f}x the time, "
        say(f"  {trial.knob} = {trial.value}: {ratio}{trial.verdict}", trial.noise)

    values = Tuner(device, workloads, seconds).run(note)
    path = str(tuning.store(device.info, values)) if values else None
    say(f"stored {values} in {path}" if values else "nothing to tune for these workloads on this device")
    return {"values": values, "file": path, "trials": trials}


def _run_steps(options: dict[str, Any], report: _Report) -> None:
    if given := [name for name in ("workload", "op", "tune", "kernels") if options[name]]:
        raise linattn.InputError(f"--step is given with --{given[0]}, which is for single layers")
    names, settings = catalogue.matching("--step", options["step"], steps.STEPS), _settings(options["set"])
    for opened in _devices(options["backend"]):
        device = opened.variant(settings)
        scale = steps.scale_for(catalogue.sizes_for(device))
        report.add_device(device).update(layers=scale.layers, context=scale.context)
        report.say(f"{scale.layers} mixers of Qwen3.5-9B in float16, with {scale.context} tokens of context")
        report.say(f"{'step':<14}{'mean ms':>10}{'median ms':>11}{'device ms':>11}  work")
        for name in names:
            result = steps.measure(name, device, scale)
            figures = "{mean_ms:>10.3f}{median_ms:>11.3f}{device_ms:>11.3f}  {work}"
            line = "{step:<14}" + (figures if result["ok"] else "FAILED: {failure}")
            report.add_result(result, line.format(**result))
            device.trim()
        report.say("")


def _model_lines(result: dict[str, Any]) -> str:
    if not result["ok"]:
        return f"{result['workload']:<20}FAILED: {result['failure']}"
    if "figures" in result:
        figures = (f"\n  {name:<28}{value:>12,.3f}" for name, value in result["figures"].items())
        caveat = "" if result["checked"] else " (tokens unchecked: the model has experts)"
        return "{workload}: {work}".format(**result) + caveat + "".join(figures)
    lines = ["{workload:<20}{tokens_per_s:>12,.1f}{pass_ms:>10.3f}  {work}".format(**result)]
    if "hit_rate" in result:
        lines[0] += f"; {result['hit_rate']:.0%} of the experts were in the cache"
    lines += map(
        "  {kernel:<50}{launches:>4} launches{ms:>10.3f} ms{share:>5.0%}{of_limit:>5.0%} of limit".format_map,
        result.get("kernels", []),
    )
    return "\n".join(lines)


def _run_model(options: dict[str, Any], report: _Report) -> None:
    from linattn.bench import engine
    from linattn.bench import model as figures
    from linattn.engine.loading import planned

    if given := [name for name in ("op", "step", "tune") if options[name]]:
        raise linattn.InputError(f"--model is given with --{given[0]}, which is not for a model")
    settings = _settings(options["set"])
    report.fields["model"] = options["model"]
    for spec in options["backend"] or ["auto"]:
        plan = planned(options["model"], options["dtype"], options["quantize"])
        device = model_device(spec, plan.prefers_vulkan(options["device_memory"])).variant(settings)
        served = catalogue.matching("--engine", options["engine"], engine.WORKS)
        names = figures.select(options["workload"], device.kind) if options["workload"] or not served else ()
        report.add_device(device)
        model = linattn.load_model(options["model"], device, **{name: options[name] for name in _OF_LOADING})
        report.say(model.placement)
        bench, shrink = figures.ModelBench(model), 1 if device.kind == "gpu" else 16
        if names:
            found = report.add_limits(device)
            report.say(f"{'workload':<20}{'tokens/s':>12}{'pass ms':>10}  work")
        for name in (*names, *served):
            if name in names:
                result = bench.measure(name, options["seconds"], found)
            else:
                result = engine.EngineBench(model, shrink).measure(name)
            report.add_result(result, _model_lines(result))
        del model, bench
        device.trim()
        report.say("")


def _run(options: dict[str, Any], report: _Report) -> None:
    patterns, ops, seconds = options["workload"], options["op"], options["seconds"]
    names = catalogue.select(patterns, ops)
    tuned = catalogue.select(patterns or ["*"], ops)
    settings = _settings(options["set"])
    for opened in _devices(options["backend"]):
        device = opened.variant(settings)
        workloads = catalogue.workloads(catalogue.sizes_for(device))
        about = report.add_device(device)
        if options["tune"]:
            about["tuning"] = _tune(device, {name: workloads[name] for name in tuned}, seconds / 2, report)
            device = device.variant(about["tuning"]["values"])
        found = report.add_limits(device)
        report.say(_HEADER)
        for name in names:
            result = results.measure(name, workloads[name], device, found, seconds, options["kernels"])
            report.add_result(result, _line(result))
        device.trim()
        report.say("")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--backend", multiple=True, metavar="SPEC", help="A device. Default: each OpenCL and Vulkan one."
)
@click.option("--op", multiple=True, metavar="NAME", help="Only the workloads of this layer.")
@click.option("--workload", multiple=True, metavar="NAME", help="Only this workload; * matches any text.")
@click.option("--step", multiple=True, metavar="NAME", help="Time this step of a whole model; * for all.")
@click.option("--model", metavar="SOURCE", help="Time this model instead. Default device: the best.")
@click.option("--engine", multiple=True, metavar="NAME", help="For --model: time this use of an Engine.")
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="For --model.")
@click.option("--quantize", type=click.Choice(["q8_0", "q4_0"]), help="For --model.")
@click.option("--device-memory", type=Bytes(), help="For --model: the most for weights on the device.")
@click.option("--list", is_flag=True, help="List the workloads and exit.")
@click.option("--tune", is_flag=True, help="First search the tuning parameters, and store the best.")
@click.option("--set", multiple=True, metavar="NAME=VALUE", help="A tuning parameter's value for this run.")
@click.option("--kernels", is_flag=True, help="Also give each kernel's time.")
@click.option("--seconds", type=FiniteRange(0, 600), default=0.2, help="Time spent on each figure.")
@click.option("--json", is_flag=True, help="Print JSON instead of a table.")
def main(**options: Any) -> None:
    """Times linattn's layers or a whole model, and sets each time against the device's measured limits.

    Figures that should not be trusted are marked NOISY. Exits with 0 if every workload ran and was right,
    1 if one was not, and 2 if it could not run.
    """
    if options["list"]:
        workloads = catalogue.workloads(catalogue.GPU)
        listed = {name: {"op": each.op, "shape": str(each)} for name, each in workloads.items()}
        lines = [f"{name:<27}{each.op:<18}{each}" for name, each in workloads.items()]
        click.echo(json.dumps(listed, indent=2) if options["json"] else "\n".join(lines))
        return
    report = _Report(is_silent=options["json"])
    try:
        run = _run_model if options["model"] else _run_steps if options["step"] else _run
        if run is not _run_model and (options["engine"] or any(options[x] is not None for x in _OF_LOADING)):
            raise linattn.InputError("--dtype, --quantize, --device-memory and --engine need --model")
        run(options, report)
    except (linattn.Error, OSError) as error:
        click.echo(f"linattn-bench: {error}", err=True)
        sys.exit(2)
    if report.fields["noisy"]:
        report.say(
            "Do not trust the figures marked NOISY. Run again on an idle machine, with more --seconds."
        )
    if options["json"]:
        click.echo(json.dumps(report.fields, indent=2))
    sys.exit(0 if report.fields["ok"] else 1)


if __name__ == "__main__":
    main()
