"""The speed benchmark: each row measures a fast path beside its plain baseline, in one run."""
