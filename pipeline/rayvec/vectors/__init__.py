"""`rayvec.Vectors`: the front over a model, its evaluation and its exports. It starts no Ray."""
