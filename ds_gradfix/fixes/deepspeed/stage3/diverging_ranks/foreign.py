"""Collectives that are not ZeRO-3's: those of the script, of other libraries, and of the model itself."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .....registry import Original
from .intents import Intent, Kind
from .team import free_team


def serve_until_all_call(name: str, original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Collectives of a background thread, such as a checkpoint writer's, pass: they have no place among the rounds."""
    team = free_team()
    if team is None or not team.callers.is_training_thread() or group.size() == 1:
        return original(group, *args, **kwargs)
    place = team.callers.place()
    if group.size() < team.size:
        if place and group in dist.distributed_c10d._world.pg_group_ranks:
            team.subgroup_calls.note(sorted(dist.get_process_group_ranks(group)), f"{name} in {place}")
        return original(group, *args, **kwargs)
    if group is not dist.group.WORLD and group in dist.distributed_c10d._world.pg_names:
        name = f"{name} on group {dist.distributed_c10d._world.pg_names[group]}"
    with team.turn():
        if place:
            team.wait_for(Intent(Kind.MODEL_COLLECTIVE, detail=f"{name} in {place}"))
        else:
            team.wait_for(Intent(Kind.SCRIPT_COLLECTIVE, detail=name))
        return original(group, *args, **kwargs)
