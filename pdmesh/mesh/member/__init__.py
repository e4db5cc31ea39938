"""What every node has, whatever its engine: a role, heartbeats to its routers, and a feed of KV events."""
