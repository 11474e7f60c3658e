"""Results as records, as results.csv, and as tables in the terminal."""
