"""The connector, which moves KV blocks from one pool to another under leases.

connector.py and sync.py are its public faces, over core.py. owner/ offers blocks and reader/ loads them, with
the calls in protocol.py and over the transports that transports.py opens.
"""
