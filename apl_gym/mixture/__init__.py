"""The Gaussian mixture over the whole pool, behind the `transductive` and `distilled` learners."""
