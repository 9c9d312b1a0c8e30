"""Find a tied layer's weights under names such as `linear.weight`, and connect several ties in one order."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from ....registry import Handler, NotNeeded, Original, Patch
from . import seams


def _probe() -> None:
    if "_recursive_getattr" in seams.LIST_TIED.words():
        raise NotNeeded("nested names are already followed")
    seams.LIST_TIED.expect(uses=["getattr", "tied_comms", "weight_attr"])
    seams.CONNECT_TIED.expect(uses=["_layer_specs", "TiedLayerSpec"])


def _with_nested_names(original: Original, pipeline: Any) -> Any:
    """For the length of the call, a plain `getattr` finds each weight under its whole name."""
    nested = [
        (tie["module"], name) for tie in pipeline.tied_comms.values() for name in tie["weight_attr"] if "." in name
    ]
    try:
        for layer, name in nested:
            vars(layer)[name] = attrgetter(name)(layer)
            PATCH.acted()
        return original(pipeline)
    finally:
        for layer, name in nested:
            vars(layer).pop(name, None)


def _connect_one_by_one(original: Original, pipeline: Any) -> dict[Any, Any]:
    """Stock goes through a set of the keys, and the order of strings in a set differs from process to process."""
    from deepspeed.runtime.pipe.module import TiedLayerSpec

    specs, ties = pipeline._layer_specs, {}
    keys = [spec.key if isinstance(spec, TiedLayerSpec) else None for spec in specs]
    distinct = dict.fromkeys(spec.key for spec in specs if isinstance(spec, TiedLayerSpec))
    if len(distinct) < 2:
        return original(pipeline)
    PATCH.acted()
    try:
        for chosen in distinct:
            pipeline._layer_specs = [spec if key == chosen else None for spec, key in zip(specs, keys)]
            ties.update(original(pipeline))
    finally:
        pipeline._layer_specs = specs
    return ties


PATCH = Patch(
    id="pipeline-tied-names",
    fault="a nested tied_weight_attr crashes, and several tied layers can hang or be mixed up",
    affected="<0.16.6",
    silent=True,
    configs=({"zero_stage": (0, 1)},),
    only_if="a TiedLayerSpec names a weight with a dot, or a PipelineModule has several tied keys",
    protocol=1,
    probe=_probe,
    handlers=(
        Handler(seams.CONNECT_TIED, _connect_one_by_one),
        *(Handler(seam, _with_nested_names) for seam in (seams.BROADCAST_TIED, seams.LIST_TIED, seams.SUM_TIED)),
    ),
)
