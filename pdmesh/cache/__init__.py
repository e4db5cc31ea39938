"""Who holds which block of a KV pool, which prefix each one caches, and the tiers below the pool."""
