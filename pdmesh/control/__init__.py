"""The control plane: typed calls over ZeroMQ ROUTER/DEALER."""
