"""Times each fast path beside its plain alternative: ``python -m benchmarks``."""
