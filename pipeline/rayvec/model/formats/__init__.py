"""Vector files, a module for each format."""
