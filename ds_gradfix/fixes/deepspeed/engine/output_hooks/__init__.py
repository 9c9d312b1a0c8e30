"""From 0.18.3, hooks on a model's outputs divide by the accumulation steps. Let each pass choose which do."""

from .....registry import Handler, Shared, Target
from .. import seams
from .division import make_mutable_hook


def _probe() -> None:
    Target(f"{seams.ENGINE}.forward").expect(uses=["register_output_backward_hooks", "_backward_prologue_per_tensor"])
    seams.MAKE_OUTPUT_HOOK.expect(
        takes=["tensor"], uses=["preprocess_done", "preprocess_once_fn", "preprocess_per_tensor_fn"]
    )


MUTABLE_HOOKS = Shared("output-hooks", (Handler(seams.MAKE_OUTPUT_HOOK, make_mutable_hook),), _probe)
