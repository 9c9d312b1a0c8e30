"""A Megatron-Core script that never mentions the plugin, in a new interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import _ds_gradfix_boot
from ds_gradfix.verify.fixture import is_installed

pytestmark = pytest.mark.slow
SCRIPT = """
import json, sys, torch
from megatron.core import tensor_parallel

# Stand-ins for a GPU's random state.
torch.cuda.get_rng_state = tensor_parallel.random._get_cuda_rng_state = lambda *a, **k: torch.get_rng_state()
tensor_parallel.random._set_cuda_rng_state = lambda *a, **k: None

recomputed, head = torch.nn.Linear(2, 1), torch.nn.Parameter(torch.tensor(3.0))
(head * tensor_parallel.checkpoint(recomputed, False, torch.ones(2))).sum().backward()
gradient = recomputed.weight.grad
print(json.dumps({"gradient": gradient if gradient is None else gradient.tolist(), "modules": list(sys.modules)}))
"""
OTHER_FRAMEWORKS = {"deepspeed", "tensor_parallel", "neuronx_distributed"}


def run_script(folder, switch):
    if not is_installed("megatron.core"):
        pytest.skip("megatron-core is not installed")
    script = folder / "train.py"
    script.write_text(SCRIPT)
    for name in OTHER_FRAMEWORKS:  # so that an attempt to import one would succeed, and show
        (folder / f"{name}.py").touch()
    boot = Path(_ds_gradfix_boot.__file__).parent
    # The hook does the work of the .pth file, which a checkout has not installed.
    path = [str(boot / "site_hook"), str(boot.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "DS_GRADFIX": switch, "PYTHONPATH": os.pathsep.join(path), "RANK": "0"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_the_variable_patches_it_and_imports_no_other_framework(tmp_path):
    result, log = run_script(tmp_path, "1")
    assert result["gradient"] == [[3, 3]]
    assert "megatron-frozen-recompute changes results" in log
    assert not OTHER_FRAMEWORKS & set(result["modules"])


def test_without_the_variable_it_is_stock(tmp_path):
    result, _ = run_script(tmp_path, "")
    assert result["gradient"] is None
    assert "ds_gradfix" not in result["modules"]
