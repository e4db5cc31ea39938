"""Request traces, and plans for a fleet in virtual time."""
