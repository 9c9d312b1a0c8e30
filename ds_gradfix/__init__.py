"""The gradients that single-process PyTorch gives, or an error that names the cause.

Importing this package turns the default patches on, before or after the frameworks are imported.
"""

from .activation import apply, revert, status, switch_on
from .checking import check
from .checking.audit import audit
from .errors import BoundaryError, GradfixError, MismatchError, PatchError, PeerError, SettingsError
from .registry import PatchStatus, State
from .registry.activity import report

__version__ = "0.3.0"
__all__ = [
    "BoundaryError",
    "GradfixError",
    "MismatchError",
    "PatchError",
    "PatchStatus",
    "PeerError",
    "SettingsError",
    "State",
    "apply",
    "audit",
    "check",
    "report",
    "revert",
    "status",
]

switch_on()
del switch_on
