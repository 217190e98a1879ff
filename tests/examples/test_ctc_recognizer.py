import pytest


@pytest.mark.slow
def test_ctc_recognizer_transcribes_held_out_utterances(run_example):
    assert run_example("ctc_recognizer", "--accelerator", "cpu")["exact_match"] > 0.8
