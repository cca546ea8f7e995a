"""Detection metrics per class, and for the base and the novel classes."""

from .evaluator import FewShotEvaluator, summarise

__all__ = ["FewShotEvaluator", "summarise"]
