"""Who holds which block of a KV pool."""
