"""What runs where: a run's needs, its plan, and the actors that carry it out."""
