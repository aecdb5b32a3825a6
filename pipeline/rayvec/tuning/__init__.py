"""`rayvec tune`: searching for the settings that score best. Only the driver needs Optuna."""
