"""The owner's side of a transfer: it offers blocks under leases."""
