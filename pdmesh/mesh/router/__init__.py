"""A router: it tracks the nodes, chooses a pair for each request, and moves a stream whose node fails."""
