"""The prefill and decode roles, the router that pairs them, and a client."""
