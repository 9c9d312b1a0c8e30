"""List the faults that the installed releases and a DeepSpeed config are open to. Imports no framework."""

from __future__ import annotations

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any, Mapping

import _ds_gradfix_boot

from .. import activation
from ..activation import settings
from ..activation.facts import Facts, facts_of, may_expose, must_expose
from ..errors import SettingsError
from ..fixes import DEEPSPEED
from ..registry import Selection
from ..registry.releases import installed_version, release_of, why_unaffected
from .config_file import read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a DeepSpeed config, or an accelerate YAML file")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    report = diagnose(options.config)
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return int(bool(report["faults"]))


def diagnose(path: Path | None) -> dict[str, Any]:
    versions = {framework.name: installed_version(framework) for framework in activation.REGISTRY.frameworks}
    config: Mapping[str, Any] = {} if path is None else read_config(path)
    try:
        facts: Facts = {} if path is None else facts_of(config, versions[DEEPSPEED.name])
        flag = settings.from_config(config, activation.known_ids)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    selection = settings.selection(flag or settings.Settings(), "the config", activation.known_ids)
    return {
        "installed": {name: version for name, version in versions.items() if version},
        "config": path and str(path),
        "faults": _faults(versions, facts, selection),
        "flag": {"in_config": flag and flag.enabled, "can_fire": not _flag_obstacle(), "reason": _flag_obstacle()},
    }


def _faults(versions: Mapping[str, str | None], facts: Facts, selection: Selection) -> list[dict[str, Any]]:
    faults = []
    for framework, patch in activation.REGISTRY.all_patches():
        version = versions[framework.name]
        if version and patch.mends and not why_unaffected(framework, patch) and may_expose(facts, patch.configs):
            faults.append(
                {
                    "patch": patch.id,
                    "framework": framework.name,
                    "silent": patch.silent,
                    "certain": not patch.only_if
                    and must_expose(facts, patch.configs)
                    and release_of(version) is not None,
                    "effect": patch.fault,
                    "only_if": patch.only_if or None,
                    "fixed_in": patch.fixed_in or None,
                    "patch_is_off": selection.objection_to(patch) or None,
                }
            )
    return sorted(faults, key=lambda fault: (not fault["silent"], not fault["certain"]))


def _flag_obstacle() -> str:
    if settings.forced_off():
        return "DS_GRADFIX=0 overrides it"
    if not _ds_gradfix_boot.started_by_pth:
        return (
            "Python did not read ds_gradfix.pth, as happens with `pip install --target`, PYTHONPATH or `python -S`; "
            "start the job with `ds-gradfix run`, or import ds_gradfix"
        )
    return ""


def _as_text(report: Mapping[str, Any]) -> str:
    installed = ", ".join(f"{name} {version}" for name, version in report["installed"].items())
    lines = [f"Installed: {installed or 'none of the supported frameworks'}"]
    if report["config"] and DEEPSPEED.name not in report["installed"]:
        lines.append("DeepSpeed is not installed here, so the config was checked only for errors.")
    elif not report["config"] and DEEPSPEED.name in report["installed"]:
        lines.append("Name your DeepSpeed config to narrow this list down.")
    for silent, heading in ((True, "Silent faults (wrong weights, no error)"), (False, "Crashes and hangs")):
        faults = [fault for fault in report["faults"] if fault["silent"] == silent]
        lines += ["", f"{heading}:", *(line for fault in faults for line in _fault_lines(fault))] if faults else []
    if not report["faults"]:
        lines += ["", "No known fault applies."]
    flag = report["flag"]
    lines += ["", "The config flag " + (f"cannot fire here: {flag['reason']}." if flag["reason"] else "can fire here.")]
    if report["config"] and report["faults"]:
        lines.append("This config sets it." if flag["in_config"] else 'Add "gradfix": true to this config.')
    return "\n".join(lines)


def _fault_lines(fault: Mapping[str, Any]) -> list[str]:
    fixed = f"fixed in {fault['framework']} {fault['fixed_in']}" if fault["fixed_in"] else "no upstream fix yet"
    details = [
        f"Effect: {fault['effect']}.",
        *([f"Only if {fault['only_if']}."] if fault["only_if"] else []),
        *([f"The patch is off: {fault['patch_is_off']}."] if fault["patch_is_off"] else []),
    ]
    wrapped = [textwrap.fill(text, 116, initial_indent=" " * 6, subsequent_indent=" " * 8) for text in details]
    return [f"  {'APPLIES' if fault['certain'] else 'may apply'}: patch {fault['patch']} ({fixed})", *wrapped]
