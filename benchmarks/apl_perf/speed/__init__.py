"""The speed benchmark behind benchmarks/speed.py. Each row times a fast path beside its plain baseline."""
