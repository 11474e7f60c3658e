"""From results to conclusions. Nothing here needs torch."""
