"""The reader's side of a transfer.

A load passes down these objects. `Reader` (load.py) gives it a deadline. Its `Roster` finds the owners that
it needs, and shares.py says what to take from each. A `RankLoad` makes the calls to one owner, and retries
them. Its `LeasePump` moves the bytes, with a `SlicePump` for each group, over a link from the `LinkPool`.
`RemoteOwners` has the control connections, and knows which links are down.
"""
