"""What `doctor` finds, in the form of its JSON report. It goes by release numbers and settings."""

from __future__ import annotations

import os
from typing import Any, Dict, Mapping, NamedTuple

import _ds_gradfix_boot
from _ds_gradfix_boot.config_watch import flag_in

from .. import activation
from ..activation import settings
from ..activation.facts import Facts, certainly_applies, facts_of, may_expose
from ..activation.megatron_facts import facts_of_arguments
from ..errors import SettingsError
from ..fixes import DEEPSPEED, MEGATRON
from ..registry import Framework, Patch, Selection, State
from ..registry.plan import plan
from ..registry.recognise import Code, Recognition
from ..registry.releases import installed_version, is_past, is_too_old, may_hold, why_untested
from ..variables import switch
from .described_job import DescribedJob
from .megatron_source import megatron_for
from .run import SITE_HOOK
from .unmet import unmet_in_arguments, unmet_in_config
from .unpatched import UNPATCHED

Entry = Dict[str, Any]


class _Evidence(NamedTuple):
    versions: Mapping[Framework, str | None]
    facts: Mapping[Framework, Facts]
    checkouts: tuple[Framework, ...]

    def release_may_have(self, framework: Framework, patch: Patch) -> bool:
        version = self.versions[framework]
        # A checkout takes the number of the release to come, whose fix it may still lack.
        is_early = framework in self.checkouts and is_past(patch, version) and may_hold(f"<={patch.fixed_in}", version)
        others_fit = all(may_hold(releases, self.versions[other]) for other, releases in patch.only_with)
        return bool(version) and others_fit and (is_early or may_hold(patch.affected, version))


def diagnose(job: DescribedJob) -> Entry:
    versions = {framework: installed_version(framework) for framework in activation.REGISTRY.frameworks}
    config_facts, flag = _read(job, versions[DEEPSPEED])
    facts = dict.fromkeys(versions, config_facts)
    facts[MEGATRON], megatron = {}, None
    if job.megatron_arguments is not None:
        facts[MEGATRON], megatron = facts_of_arguments(job.megatron_arguments), megatron_for(job.script)
        versions[MEGATRON] = megatron.version if megatron else None
    evidence = _Evidence(versions, facts, (MEGATRON,) if megatron and megatron.is_checkout else ())
    selection = settings.selection(flag or settings.Settings(), "the config", activation.known_ids)
    plugin = _plugin(flag, selection)
    faults = [fault for framework in versions for fault in _faults(job, framework, evidence, selection, plugin["on"])]
    unpatched = _unpatched(job, evidence)
    missing = [framework.name for framework in job.named if not versions[framework]]
    is_exposed = any(fault["for_this_job"] and not (fault["covered"] or fault["opt_in"]) for fault in faults)
    untested = {
        framework.name: reason
        for framework in job.named or (DEEPSPEED, MEGATRON)
        if versions[framework] and (reason := why_untested(framework, versions[framework]))
    }
    cannot_tell = _why_it_cannot_tell(job, missing, untested)
    return {
        "installed": {framework.name: version for framework, version in versions.items() if version},
        "config": job.config and str(job.config.path),
        "faults": sorted(faults, key=_by_weight),
        "flag": {"in_config": flag and flag.enabled, "can_fire": not _flag_obstacle(), "reason": _flag_obstacle()},
        "covered": not (is_exposed or cannot_tell or any(fault["certain"] for fault in unpatched)),
        "cannot_tell": cannot_tell,
        "untested": untested,
        "plugin": plugin,
        "unpatched": sorted(unpatched, key=_by_weight),
        "job": {
            "frameworks": [framework.name for framework in job.frameworks if versions[framework]],
            "named": [framework.name for framework in job.named],
            "missing": missing,
            "accelerate": bool(job.config and job.config.is_accelerate),
            "flag_file": job.config and job.config.flag_file and str(job.config.flag_file),
            "megatron": megatron and str(megatron.folder),
        },
    }


def _why_it_cannot_tell(job: DescribedJob, missing: list[str], untested: Mapping[str, str]) -> list[str]:
    if missing and len(missing) == len(job.named):
        return [f"this environment has no {' or '.join(missing)} for the job to import"]
    arguments = job.megatron_arguments or ()
    unmet = [*(unmet_in_config(job.config.values) if job.config else ()), *unmet_in_arguments(arguments)]
    reasons = {
        "the command names no DeepSpeed config, and doctor cannot see one that is built in code": (
            DEEPSPEED in job.named and job.config is None
        ),
        "doctor does not read the file of --yaml-cfg": any(word.startswith("--yaml-cfg") for word in arguments),
        f"an untested {' and '.join(untested)} may have faults that no patch knows": untested,
        f"the job uses {' and '.join(unmet)}, which no test of the plugin has run": unmet,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _by_weight(fault: Entry) -> tuple[bool, bool]:
    return not fault["silent"], not fault["certain"]


def _read(job: DescribedJob, deepspeed_version: str | None) -> tuple[Facts, settings.Settings | None]:
    if job.config is None:
        return {}, None
    try:
        wanted = settings.from_flag(flag_in(job.config.values), activation.known_ids)
        return facts_of(job.config.values, deepspeed_version), wanted
    except SettingsError as error:
        raise SettingsError(f"{job.config.path}: {error}") from None


def _faults(job: DescribedJob, framework: Framework, found: _Evidence, selection: Selection, on: bool) -> list[Entry]:
    patches = activation.REGISTRY.patches(framework)
    cleared = {patch.id for patch in patches if not found.release_may_have(framework, patch)}
    faulty = Recognition(Code.FAULTY, is_too_old=is_too_old(framework, found.versions[framework]))
    findings = {patch.id: Recognition(Code.FIXED) if patch.id in cleared else faulty for patch in patches}
    outcomes = plan(patches, findings, selection)
    return [
        {
            "patch": patch.id,
            "framework": framework.name,
            "silent": patch.silent,
            "certain": certainly_applies(patch, found.versions[framework], found.facts[framework]),
            "effect": patch.fault,
            "only_if": patch.only_if or None,
            "fixed_in": patch.fixed_in or None,
            "patch_is_off": outcomes[patch.id].reason if outcomes[patch.id].state is not State.APPLIED else None,
            "for_this_job": framework in job.frameworks,
            "covered": on and outcomes[patch.id].state is State.APPLIED,
            "opt_in": not patch.default and patch.id not in selection.enable,
        }
        for patch in patches
        if patch.mends
        and patch.id not in cleared
        and may_expose(found.facts[framework], patch.configs)
        and outcomes[patch.id].state is not State.NOT_NEEDED  # another has taken its place
    ]


def _unpatched(job: DescribedJob, found: _Evidence) -> list[Entry]:
    return [
        {
            "framework": known.framework.name,
            "silent": known.silent,
            "certain": certainly_applies(known, found.versions[known.framework], found.facts[known.framework]),
            "effect": known.fault,
            "only_if": known.only_if or None,
            "way_out": known.way_out,
        }
        for known in UNPATCHED
        if known.framework in job.frameworks
        and found.versions[known.framework]
        and may_hold(known.affected, found.versions[known.framework])
        and may_expose(found.facts[known.framework], known.configs)
    ]


def _plugin(flag: settings.Settings | None, selection: Selection) -> Entry:
    """Whether the job, started from this environment, has the plugin on. An import in its script is not seen."""
    if selection.off_because:
        return {"on": False, "reason": selection.off_because}
    if not _starts_with_python():
        return {"on": False, "reason": "Python does not load it here"}
    if flag is not None:
        return {"on": True, "reason": "turned on by the config"}
    if switch("DS_GRADFIX"):
        return {"on": True, "reason": "turned on by DS_GRADFIX=1"}
    return {"on": False, "reason": "nothing turns it on"}


def _starts_with_python() -> bool:
    return _ds_gradfix_boot.started_by_pth or SITE_HOOK in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _flag_obstacle() -> str:
    if settings.forced_off():
        return "DS_GRADFIX=0 overrides it"
    if not _starts_with_python():
        return (
            "Python did not read ds_gradfix.pth, as happens with `pip install --target`, PYTHONPATH or `python -S`; "
            "start the job with `ds-gradfix run`, or import ds_gradfix"
        )
    return ""
