"""The mesh's shared secrets, from wherever they were set."""

from pdmesh.config.schema import SecurityConfig
from pdmesh.config.sources import read_text
from pdmesh.errors import ConfigError


def secrets_of(security: SecurityConfig) -> tuple[str, ...]:
    """Return no secret, one or two. The first is used; the second is only accepted, for rotation."""
    if security.secret_file is None:
        if security.second_secret and not security.secret:
            raise ConfigError("security.second_secret is set, but security.secret is not")
        return tuple(secret for secret in (security.secret, security.second_secret) if secret)
    if security.secret or security.second_secret:
        raise ConfigError("set a secret (PDMESH_SECRET) or a secret file, not both")
    lines = read_text(security.secret_file, "secret file").split("\n")
    secrets = tuple(line.strip() for line in lines if line.strip())
    if len(secrets) not in (1, 2):
        raise ConfigError(
            f"{security.secret_file}: expected one or two secrets, a line each, not {len(secrets)}"
        )
    return secrets
