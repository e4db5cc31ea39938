"""The reader's side of a transfer: it loads leased blocks into its own pool."""
