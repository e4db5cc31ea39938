"""What an owner shows of one lease in its slots, for readers to find in the data path."""

from pdmesh.connector.manifest import Manifest, groups_of
from pdmesh.data.slots import ENTRY_BYTES, LeaseSlots, key_hash, lease_token


class Listing:
    """A lease's token, and the entry of its key."""

    def __init__(self, slots: LeaseSlots, lease: str) -> None:
        self._slots = slots
        self._lease = lease
        self._token = b""
        self._key = b""

    def publish_token(self, digest: int) -> None:
        self._token = lease_token(self._lease, digest)
        self._slots.publish(self._token)

    def publish_key(self, key: str, manifest: Manifest) -> None:
        """List the manifest of a ready lease, unless it is too long for an entry."""
        blocks = sum(len(group.blocks) for group in groups_of(manifest))
        if not self._key and blocks < ENTRY_BYTES:
            self._key = key_hash(key)
            self._slots.publish_entry(self._key, self._lease.encode() + manifest.to_bytes())

    def withdraw(self) -> None:
        if self._token:
            self._slots.withdraw(self._token)
        if self._key:
            self._slots.withdraw_entry(self._key)
