from ..checking.audit.findings import NO_GRADIENT, NON_FINITE, ONLY_ZEROS, Finding, lines

__all__ = ["NON_FINITE", "NO_GRADIENT", "ONLY_ZEROS", "Finding", "lines"]
