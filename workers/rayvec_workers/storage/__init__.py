"""Files and buckets: reading and writing them, and waiting out their outages."""
