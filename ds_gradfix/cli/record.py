"""The file that `verify --record` writes: this machine's hardware and versions, and the results so far."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import platform
import socket
import subprocess
from pathlib import Path
from typing import Any

from .. import __version__, activation
from ..errors import GradfixError
from ..registry.releases import installed_version

FORMAT = 1


class Record:
    """Written again after each fixture, so that a run that is cut short keeps what it has found."""

    def __init__(self, path: str, device: str) -> None:
        self._path = Path(path)
        try:
            self._path.touch(exist_ok=False)
        except OSError as error:
            raise GradfixError(f"cannot create the record {path}: {error.strerror}") from None
        self._heading = {
            "record": FORMAT,
            "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
            "hardware": _hardware(device),
            "versions": _versions(device),
        }
        self.write({"device": device, "ok": False, "results": []}, complete=False)

    def write(self, outcome: dict[str, Any], complete: bool) -> None:
        text = json.dumps({**self._heading, "complete": complete, **outcome}, indent=2)
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        draft.write_text(f"{text}\n")
        draft.replace(self._path)


def without_private_names(text: str) -> str:
    """For what ranks have printed, where NCCL starts its lines with the host's name."""
    home = os.path.expanduser("~").rstrip("/")
    return (text.replace(f"{home}/", "~/") if home else text).replace(f"{socket.gethostname()}:", "host:")


def _hardware(device: str) -> dict[str, Any]:
    import torch

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if device == "cuda" else 0))
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "gpus": [
            {"name": gpu.name, "memory_mib": gpu.total_memory >> 20, "capability": f"{gpu.major}.{gpu.minor}"}
            for gpu in gpus
        ],
    }


def _versions(device: str) -> dict[str, str | None]:
    import torch

    versions = {"ds_gradfix": __version__, "python": platform.python_version()}
    frameworks = {framework.name: installed_version(framework) for framework in activation.REGISTRY.frameworks}
    if device != "cuda":
        return {**versions, **frameworks}
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else None
    return {**versions, **frameworks, "cuda": torch.version.cuda, "nccl": nccl, "driver": _driver()}


def _driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.partition("\n")[0]
    return None
