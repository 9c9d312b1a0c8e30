"""The Megatron-Core example. Its ranks are forked, which spares each the imports."""

import contextlib
import io
import os
import runpy
import sys

import pytest
import torch.distributed as dist
from support import CHECKOUT, require

from ds_gradfix.fixes import MEGATRON
from ds_gradfix.verify.trial import PATCHED, STOCK, on_ranks

EXAMPLE = CHECKOUT / "examples" / "megatron_lora.py"


def run_example(device):
    os.environ["WORLD_SIZE"], sys.argv = "2", [EXAMPLE.name, "--steps", "2"]
    dist.init_process_group = dist.destroy_process_group = lambda *args: None  # the rank has its group already
    main = runpy.run_path(str(EXAMPLE))["main"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(), output.getvalue()


@pytest.mark.parametrize(
    ("plugin", "code", "verdict"),
    [
        (PATCHED, 0, "8 of 8 adapter weights were trained. The updates match"),
        (STOCK, 1, "0 of 8 adapter weights were trained. The updates DO NOT match"),
    ],
    ids=["patched", "stock"],
)
def test_the_adapters_train_only_with_the_plugin(plugin, code, verdict):
    require(MEGATRON)
    (first, _), (last, output) = on_ranks(MEGATRON, run_example, 2, plugin)
    assert (first, last, verdict in output) == (code, code, True), output
