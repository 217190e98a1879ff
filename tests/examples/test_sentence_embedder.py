import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def arguments(corpora):
    files = corpora / "banking77/train.csv", corpora / "banking77/test.csv"
    return "sentence_embedder", *files, "--accelerator", "cpu", "--epochs", 2


def test_embedder_reaches_target_accuracy(run_example, arguments):
    accuracies = run_example(*arguments)
    assert accuracies["untrained"] < 0.7
    assert accuracies["trained"] > 0.85


def test_embedder_reaches_target_accuracy_with_all_gather_on_two_ranks(launch_example, arguments):
    output = launch_example(*arguments, "--devices", 2)
    assert float(output.rpartition("-> ")[2].split()[0]) > 0.85
