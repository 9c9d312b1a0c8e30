"""Replace DeepSpeed's guesses about what crosses a stage with a description of it."""

from __future__ import annotations

from ...registry import Edits, Patch


def install(edits: Edits) -> None:
    from ._pipeline_instructions import Instructions

    Instructions(edits, PATCH.id).install()


PATCH = Patch(
    id="pipeline-boundary",
    fault="masks, position ids, unused outputs and frozen stages crash a pipeline; some tensors get wrong gradients",
    affected="",
    install=install,
    silent=True,
    changes_numbers="only if a complex tensor, or an integer tensor before a float one, crosses between stages",
    upstream=tuple(
        f"https://github.com/deepspeedai/DeepSpeed/issues/{number}"
        for number in (7270, 3302, 3895, 688, 4777, 5696, 5518)
    ),
    configs=({"zero_stage": (0, 1)},),
    only_if="a PipelineModule passes anything but differentiable floats of fixed shape between stages",
)
