import os
from pathlib import Path

import hypothesis
import pytest

# Test processes share few cores, where idle OpenMP threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    # The other tests start more workers than most machines have GPUs, and expect a CPU's rounding.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and -m gpu")


@pytest.fixture(scope="session")
def shared():
    """Real corpora and the files of other tools, kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family="gpt2", bos=False, seed=0) is the folder of a random model and its tokenizer."""
    from tests.models import save_tiny_model

    root = tmp_path_factory.mktemp("models")

    def folder(family="gpt2", bos=False, seed=0):
        path = root / f"{family}-{int(bos)}-{seed}"
        if not path.exists():
            save_tiny_model(path, family, bos, seed)
        return str(path)

    return folder
