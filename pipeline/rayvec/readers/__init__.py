"""Reading users' input. Each format has a module, whose reader yields batches."""
