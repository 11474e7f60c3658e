"""What an experiment's results show: which rows compare, their tests, and the verdicts. It needs no torch."""
