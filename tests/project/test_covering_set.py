"""The releases that CI runs leave no patch out."""

import runpy

from support import CHECKOUT

from ds_gradfix.activation import REGISTRY
from ds_gradfix.fixes import NEURON


def test_every_patch_is_applied_on_some_release_that_ci_runs():
    matrix = runpy.run_path(str(CHECKOUT / "ci" / "matrix_releases.py"))
    # The tests run neuronx-distributed's patches on a stand-in.
    installed = [matrix["Release"](framework.name, "installed") for framework in REGISTRY.frameworks]
    covered = set().union(*map(matrix["patches_applied_on"], matrix["covering_set"]() + installed))
    assert {patch.id for framework, patch in REGISTRY.all_patches() if framework is not NEURON} <= covered
