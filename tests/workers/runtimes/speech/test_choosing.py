import pytest

from workers.runtimes.transformers.speech.choosing import split_phrases

# Tokens from 100 on are times, two frames apart.


@pytest.mark.parametrize(
    ("tokens", "times", "covered"),
    [
        ([100, 1, 110, 112, 2, 130], [(0, 20), (24, 60)], 80),
        ([100, 1, 110, 112, 2], [(0, 20)], 20),
        ([100, 1, 110, 110], [(0, 20)], 20),
        ([105, 1, 2], [(10, 80)], 80),
        ([100, 1, 140, 140, 2], [(0, 80), (80, 80)], 80),
    ],
    ids=["whole", "cut off", "only begun", "never ended", "past the sound"],
)
def test_a_phrase_that_a_window_cuts_off_is_left_for_the_next(tokens, times, covered):
    phrases, frames = split_phrases(tokens, 100, 80)
    assert ([phrase[:2] for phrase in phrases], frames) == (times, covered)
