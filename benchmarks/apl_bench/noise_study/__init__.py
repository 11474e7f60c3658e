"""JoAPR's experiment: a few labels a class, some of them wrong, under each way of training."""
