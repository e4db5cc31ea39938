"""The scheduler: continuous batching and prefix caching, with no I/O and no tensors."""
