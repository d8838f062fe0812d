"""On the CPU, a student's recurrence does not depend on how its tokens are cut into steps."""

from models.scoring import assert_deterministic


def test_load_chunks_threads_and_the_cache_change_no_logprob(serve, lively_students):
    assert_deterministic(serve, lively_students["gpt_oss"], {})
