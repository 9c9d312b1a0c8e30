"""The names under which release 0.1.0 offered the audit. It lives in `checking.audit`."""

from ..checking.audit import audit

__all__ = ["audit"]
