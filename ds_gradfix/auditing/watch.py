from ..checking.audit.watch import MOST_EXTRA_STEPS, MOST_PASSES, MOST_SKIPPED_STEPS, Audit, start

__all__ = ["MOST_EXTRA_STEPS", "MOST_PASSES", "MOST_SKIPPED_STEPS", "Audit", "start"]
