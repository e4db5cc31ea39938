"""The keys that come from a mesh's shared secret: one for each purpose, so that none stands for another."""

import hmac
from collections.abc import Sequence

from pdmesh.address import Address
from pdmesh.errors import ConfigError

MIN_SECRET = 8  # characters

Secrets = str | Sequence[str] | None


class Keys:
    """The keys derived from one or two shared secrets. It is falsy if there is no secret.

    The first secret signs. A second is accepted too, which allows rotation.
    """

    def __init__(self, secrets: Secrets) -> None:
        given = () if secrets is None else (secrets,) if isinstance(secrets, str) else secrets
        if not isinstance(given, list | tuple) or not all(isinstance(secret, str) for secret in given):
            raise ConfigError("secret must be a string, or a list of two during a rotation")
        if len(given) > 2:
            raise ConfigError(f"give one secret, or two during a rotation, not {len(given)}")
        for name, secret in zip(("secret", "second secret"), given, strict=False):
            if len(secret) < MIN_SECRET:
                raise ConfigError(
                    f"the {name} has under {MIN_SECRET} characters: make one with `openssl rand -hex 32`"
                )
        self._secrets = [secret.encode(errors="surrogatepass") for secret in dict.fromkeys(given)]

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def __repr__(self) -> str:
        return "Keys(...)" if self else "Keys(None)"

    def derive(self, purpose: str) -> list[bytes]:
        """Derive a 32-byte key from each secret. With no secret there is one, which anyone can derive."""
        label = f"pdmesh 1 {purpose}".encode()
        return [hmac.digest(secret, label, "sha256") for secret in self._secrets or [b""]]

    def sign(self, purpose: str, data: bytes) -> str:
        return self.signatures(purpose, data)[0]

    def signatures(self, purpose: str, data: bytes) -> list[str]:
        """Sign `data` with each secret."""
        return [hmac.digest(key, data, "sha256").hex() for key in self.derive(f"sign {purpose}")]

    def verify(self, purpose: str, data: bytes, signature: str) -> bool:
        """Whether either secret made `signature`. The time taken does not depend on how wrong it is."""
        given = signature.encode(errors="replace")
        return True in [hmac.compare_digest(ours.encode(), given) for ours in self.signatures(purpose, data)]

    def may_dial(self, address: Address) -> bool:
        """Whether to trust the address in a verified ticket.

        Without a secret anyone can sign one, and could aim this process at any host: so only loopback.
        """
        return bool(self) or address.is_loopback
