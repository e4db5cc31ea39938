from pdmesh.backoff import Backoff


def test_delays_double_up_to_the_longest_and_start_again_after_a_success():
    backoff = Backoff(1, 5)
    assert [backoff.next() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next() == 1


def test_a_costly_failure_skips_the_short_delays():
    backoff = Backoff(1, 10)
    assert [backoff.next(at_least=4), backoff.next(), backoff.next(at_least=60)] == [4, 8, 10]
