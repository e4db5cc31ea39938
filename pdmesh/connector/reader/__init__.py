"""The reader's side of a transfer.

A load passes down three objects. `Reader` (load.py) gives it a deadline and shares its heads among the
owner's ranks. A `RankLoad` makes the calls to one rank, and retries them. Its `SlicePump` moves the bytes,
over a link from the `LinkPool`. `RemoteOwners` has the control connections, and knows which links are down.
"""
