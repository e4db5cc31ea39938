"""KV outside the pool: in host memory, on disk and in a shared store. `stack.Tiers` is the way in."""
