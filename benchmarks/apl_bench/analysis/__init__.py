"""Statistics on the results of an experiment: confidence intervals, paired tests and ranks. It needs no torch."""
