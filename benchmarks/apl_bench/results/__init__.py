"""The results of runs: their records, results.csv, terminal tables and TensorBoard logs. None of it imports torch."""
