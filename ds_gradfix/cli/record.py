"""The file that `verify --record` writes and `--resume` reads: this machine, its versions, and the runs so far."""

from __future__ import annotations

import datetime
import json
import math
import os
import platform
import socket
import sys
from pathlib import Path
from typing import Any, Mapping

from .. import __version__, activation
from ..errors import GradfixError
from ..registry.releases import installed_version
from ..verify.gpus import Machine
from ..verify.outcome import Outcome
from ..verify.plan import Request
from ..verify.schedule import Finished, Run
from ..verify.trial import Verdict
from .verify_report import as_json, verdict_as_json

FORMAT = 2
_KEPT_OUTPUT = 8000  # characters of what the ranks of a failed run printed


class Record:
    """Written again after each run, so that a command that is cut short keeps what it has found."""

    def __init__(self, path: str, request: Request, machine: Machine, resumes: bool) -> None:
        self._path = Path(path)
        self._heading = _heading(request, machine)
        self.earlier_runs: dict[Run, Finished] = {}
        if resumes and self._path.exists():
            self._read()
            print(f"Going on from {len(self.earlier_runs)} runs in {path}.", file=sys.stderr)
            return
        try:
            with self._path.open("x") as file:
                json.dump({**self._heading, "complete": False, "ok": False, "results": [], "runs": []}, file, indent=2)
        except OSError as error:
            advice = ". Add --resume to go on from it" * isinstance(error, FileExistsError)
            raise GradfixError(f"cannot create the record {path}: {error.strerror}{advice}") from None

    def _read(self) -> None:
        try:
            earlier = json.loads(self._path.read_bytes())
            if earlier["record"] != FORMAT:
                raise self._refusal(f"it has format {earlier['record']}, and this release resumes format {FORMAT}")
            was, now = _conditions(earlier), _conditions(self._heading)
            if changes := [
                f"{name} was {was.get(name)} and is {now[name]}" for name in now if was.get(name) != now[name]
            ]:
                raise self._refusal(f"its runs were made otherwise: {'; '.join(changes)}")
            self._heading["date"] = earlier["date"]
            self.earlier_runs = dict(map(_run_from_json, earlier["runs"]))
        except OSError as error:
            raise self._refusal(str(error.strerror)) from None
        except (ValueError, LookupError, TypeError) as error:
            raise self._refusal(f"it is damaged, or no record ({type(error).__name__}: {error})") from None

    def _refusal(self, why: str) -> GradfixError:
        return GradfixError(f"cannot resume from {self._path}: {why}. To start again, name a new file.")

    def write(self, outcome: Outcome, finished: Mapping[Run, Finished]) -> None:
        report = as_json(outcome)
        for result, row in zip(report["results"], outcome.rows):
            if row.patched:
                result.update(ranks=row.ranks, same_bits=row.same_bits, output=_output_of(row.patched))
        state = {"complete": not outcome.runs_left, "not_verified": outcome.not_verified or None}
        runs = [_run_as_json(*each) for each in finished.items()]
        target = self._path.resolve()
        draft = target.with_name(f".{target.name}.draft")
        try:
            draft.write_text(json.dumps({**self._heading, **state, **report, "runs": runs}, indent=2) + "\n")
            draft.replace(target)
        except OSError as error:
            raise GradfixError(f"cannot write the record {self._path}: {error.strerror}") from None


def _heading(request: Request, machine: Machine) -> dict[str, Any]:
    frameworks = {framework.name: installed_version(framework) for framework in activation.REGISTRY.frameworks}
    return {
        "record": FORMAT,
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": os.cpu_count(),
            "gpus": machine.gpus,
        },
        "versions": {"ds_gradfix": __version__, "python": platform.python_version(), **frameworks, **machine.versions},
        "asked": {"ids": list(request.ids), "communicators": list(request.communicators)},
        "device": request.device,
    }


def _conditions(heading: Mapping[str, Any]) -> dict[str, Any]:
    """What all the runs of one record have in common. Another machine of the same kind will do."""
    gpus = [gpu["name"] for gpu in heading["hardware"]["gpus"]]
    return {"device": heading["device"], "the GPU list": gpus, **heading["asked"], **heading["versions"]}


def _run_as_json(run: Run, finished: Finished) -> dict[str, Any]:
    verdict = finished.verdict
    return {
        **run._asdict(),
        **verdict_as_json(verdict),
        "digests": verdict.digests,
        "output": None if run.stock else _output_of(verdict),
        "seconds": finished.seconds,
        "cpu_seconds": finished.cpu_seconds,
    }


def _run_from_json(fields: Mapping[str, Any]) -> tuple[Run, Finished]:
    error = math.inf if fields["result"] == "wrong" and fields["error"] is None else fields["error"]
    verdict = Verdict(fields["result"], fields["detail"], error, tuple(fields["digests"]), fields["output"] or "")
    return Run(*(fields[name] for name in Run._fields)), Finished(verdict, fields["seconds"], fields["cpu_seconds"])


def _output_of(verdict: Verdict) -> str | None:
    """A failed run's last output, without the home folder or the host's name, with which NCCL starts its lines."""
    if verdict.right:
        return None
    home, text = os.path.expanduser("~").rstrip("/"), verdict.output[-_KEPT_OUTPUT:]
    return (text.replace(f"{home}/", "~/") if home else text).replace(f"{socket.gethostname()}:", "host:")
