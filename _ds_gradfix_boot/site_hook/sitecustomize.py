"""`ds-gradfix run` and `check` put this folder on PYTHONPATH, to reach installs whose .pth file is not read."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    install_root = os.path.dirname(os.path.dirname(_HERE))
    if install_root not in sys.path:
        sys.path.append(install_root)
    import _ds_gradfix_boot

    if _ds_gradfix_boot.TRIAL_VARIABLE not in os.environ:
        # For `run`: DeepSpeed's launcher forwards PYTHONPATH to other nodes, but not this variable.
        os.environ.setdefault("DS_GRADFIX", "1")
    _ds_gradfix_boot.start()


def _run_the_sitecustomize_that_this_one_hides() -> None:
    elsewhere = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start()
_run_the_sitecustomize_that_this_one_hides()
