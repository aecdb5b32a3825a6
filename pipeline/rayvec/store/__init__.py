"""What rayvec keeps on disk: runs, prepared corpora, checkpoints, and the lease on them."""
