"""The driver's side of training: the plan, the actors, the round loop and the run's folder."""
