"""The prefix cache: the allocator of a pool's blocks, their hashes, and the tiers below the pool."""
