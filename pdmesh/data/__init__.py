"""The data plane: KV pools, and the transports that move their bytes."""
