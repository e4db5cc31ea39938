import pytest

from pdmesh import ConfigError
from pdmesh.control.keys import Keys

OLD, NEW = "the old secret", "the new secret"


def test_the_first_secret_signs_and_either_verifies():
    signature = Keys([NEW, OLD]).sign("ticket", b"data")
    verdicts = [Keys(given).verify("ticket", b"data", signature) for given in (NEW, [OLD, NEW], OLD, None)]
    assert verdicts == [True, True, False, False]


@pytest.mark.parametrize("secret", [OLD, None])
def test_a_signature_binds_its_purpose_and_its_data(secret):
    keys = Keys(secret)
    signature = keys.sign("ticket", b"data")
    assert keys.verify("ticket", b"data", signature)
    assert not keys.verify("drain", b"data", signature)
    assert not keys.verify("ticket", b"date", signature)
    assert not any(keys.verify("ticket", b"data", junk) for junk in ("", signature[:-1], "é\ud800"))


def test_keys_are_falsy_without_a_secret_and_never_show_one():
    assert [bool(Keys(given)) for given in (None, (), OLD)] == [False, False, True]
    assert OLD not in repr(Keys(OLD))


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("", "the secret has under 8"),
        ([OLD, "hunter2"], "the second secret has under 8"),
        ([OLD] * 3, "not 3"),
        (b"hunter2!", "must be a string"),
    ],
)
def test_a_useless_secret_is_refused_without_being_quoted(given, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        Keys(given)
    assert "hunter" not in str(caught.value)
