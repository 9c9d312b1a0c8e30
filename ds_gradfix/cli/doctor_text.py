"""`doctor`'s report as text. Without --all it has at most MAX_LINES lines, however many patches there are."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ..checking.audit.findings import counted
from ..fixes import DEEPSPEED, MEGATRON
from .output import paragraph

MAX_LINES = 20
Entry = Mapping[str, Any]


def as_text(report: Entry, everything: bool) -> str:
    faults = [fault for fault in report["faults"] if fault["for_this_job"]]
    optional = [fault for fault in faults if fault["opt_in"]]
    known = [*report["unpatched"], *(fault for fault in faults if not fault["opt_in"])]
    certain = sorted((fault for fault in known if fault["certain"]), key=lambda fault: bool(fault.get("covered")))
    possible = [fault for fault in known if not fault["certain"]]
    head = [*paragraph(_verdict(report, certain, possible), max_lines=3), *_installed(report), ""]
    tail = [*_set_up(report), "To test the job itself, whatever the fault: ds-gradfix check -- YOUR COMMAND"]
    if everything:
        possible.sort(key=lambda fault: "patch" not in fault)
        sections = {"Applies": certain, "May apply": possible, "Off unless enabled": optional}
        return "\n".join([*head, *(line for each in sections.items() for line in _in_full(*each)), *tail])
    folded = [*_folded(possible), *_optional(optional)]
    room = MAX_LINES - len(head) - len(folded) - len(tail) - 1
    body = [*_in_short(certain, room), *folded]
    return "\n".join([*head, *body, *([""] if body else []), *tail])


def _verdict(report: Entry, certain: Sequence[Entry], possible: Sequence[Entry]) -> str:
    """`certain` has the faults that are not covered first."""
    unknown = "; ".join(report["cannot_tell"])
    if unknown and all(fault.get("covered") for fault in certain):
        return f"CANNOT TELL: {unknown}."
    return _known(report, certain, possible) + (f" Besides, {unknown}." if unknown else "")


def _known(report: Entry, certain: Sequence[Entry], possible: Sequence[Entry]) -> str:
    patchable = [fault for fault in possible if "patch" in fault]
    if not (certain or patchable):
        return "COVERED: no fault that has a patch applies." if possible else "COVERED: no known fault applies."
    if certain:
        found = certain[0].get("patch", "a fault with no patch")
        found += " applies" if len(certain) == 1 else f" and {counted(len(certain) - 1, 'other fault')} apply"
        found += f", and {len(patchable)} more may" if patchable else ""
    else:
        found = f"{counted(len(patchable), 'known fault')} may apply"
    if report["covered"]:
        return f"COVERED: {found}; the plugin is on, with a patch for each."
    if not report["plugin"]["on"]:
        return f"NOT COVERED: {found}; the plugin is off."
    left = sum(not fault.get("covered") for fault in (*certain, *patchable))
    return f"NOT COVERED: {found}; the plugin is on, but leaves {left} of them."


def _installed(report: Entry) -> list[str]:
    job = report["job"]
    releases = [f"{name} {report['installed'][name]}" for name in job["frameworks"]]
    text = f"Installed: {', '.join(releases) or 'none of the supported frameworks'}."
    text += "".join(f" This {name} is untested: {reason}." for name, reason in report["untested"].items())
    if job["named"] == [MEGATRON.name]:
        text += " The arguments were read as Megatron-LM's. Transformer Engine's layers are not judged."
    if job["megatron"]:
        lack = ", which has no megatron.core" if MEGATRON.name in job["missing"] else ""
        text += f" The job imports {job['megatron']}{lack}."
    if DEEPSPEED.name in job["missing"] and report["config"]:
        text += " Without DeepSpeed, the config was checked only for errors."
    if not job["named"] and releases:
        text += " To narrow this down, name your config, or put the job's command after --."
    return paragraph(text, max_lines=3)


def _heading(fault: Entry) -> str:
    kind = "wrong weights, no error" if fault["silent"] else "a crash or a hang"
    if "patch" not in fault:
        return f"NO PATCH ({kind})"
    fixed = f"fixed in {fault['framework']} {fault['fixed_in']}" if fault["fixed_in"] else "no upstream fix yet"
    return f"{'covered' if fault['covered'] else 'NOT COVERED'}: {fault['patch']} ({kind}; {fixed})"


def _described(fault: Entry) -> list[str]:
    details = [
        fault["effect"],
        *([f"Only if {fault['only_if']}"] if fault["only_if"] else []),
        *([f"The patch is off: {fault['patch_is_off']}"] if fault.get("patch_is_off") else []),
        *([f"Way out: {fault['way_out']}"] if "way_out" in fault else []),
    ]
    return [*paragraph(_heading(fault), indent=2), *(line for text in details for line in paragraph(text, indent=6))]


def _in_full(title: str, faults: Sequence[Entry]) -> list[str]:
    return [f"{title}:", *(line for fault in faults for line in _described(fault)), ""] if faults else []


def _in_short(faults: Sequence[Entry], room: int) -> list[str]:
    """Describes as many faults as fit in `room` lines, and counts the rest in one line."""
    lines = ["Applies:"] if faults else []
    for shown, fault in enumerate(faults):
        described, rest = _described(fault), faults[shown:]
        if len(lines) + len(described) + (len(rest) > 1) > room:
            left = sum(not other.get("covered") for other in rest)
            return lines + paragraph(f"and {len(rest)} more, {left} of them not covered: see --all", indent=2)
        lines += described
    return lines


def _folded(faults: Sequence[Entry]) -> list[str]:
    patchable = [fault for fault in faults if "patch" in fault]
    lines = []
    if patchable:
        left = [fault["patch"] for fault in patchable if not fault["covered"]]
        cover = "none" if len(left) == len(patchable) else f"all but {', '.join(left)}" if left else "all"
        silent = sum(fault["silent"] for fault in patchable)
        text = f"May apply, with some models or scripts: {counted(len(patchable), 'fault')}, {silent} silent"
        lines += paragraph(f"{text} (see --all). Covered: {cover}.", max_lines=2)
    if unpatched := len(faults) - len(patchable):
        lines.append(f"No patch: {counted(unpatched, 'fault')} that some scripts meet. --all gives the ways out.")
    return lines


def _optional(faults: Sequence[Entry]) -> list[str]:
    if not faults:
        return []
    uses = "; ".join(f"{fault['patch']}, if {fault['only_if'] or fault['effect']}" for fault in faults)
    return paragraph(f'Off unless listed under "enable": {uses}.', max_lines=2)


def _set_up(report: Entry) -> list[str]:
    plugin, flag, config = report["plugin"], report["flag"], report["job"]["flag_file"]
    if flag["reason"]:
        way_in = "The config flag" if config or not report["job"]["named"] else "The plugin"
        return paragraph(f"{way_in} cannot fire here: {flag['reason']}.", max_lines=2)
    if plugin["on"] or flag["in_config"] is False:
        return [f"The plugin is {plugin['reason']}."]
    if config is None and report["job"]["named"]:
        return ["To turn the plugin on, set DS_GRADFIX=1 for the job, and for doctor."]
    if config is None:
        return ['The config flag can fire here. Add "gradfix": true to your DeepSpeed config, or set DS_GRADFIX=1.']
    flag_text = "`gradfix: true` under deepspeed_config" if report["job"]["accelerate"] else '"gradfix": true'
    where = "this file" if config == report["config"] else config
    return paragraph(f"To turn the plugin on, add {flag_text} in {where}, or set DS_GRADFIX=1.", max_lines=2)
