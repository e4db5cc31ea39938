"""The messages that clients, routers and nodes exchange. None of it needs torch."""
