import signal

import pytest

# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def without_latent_blocks(monkeypatch):
    """Sample the joint density, so that a model with a known answer tests the other moves."""
    monkeypatch.setattr("pymc_vb.density.latent_blocks.selection._MIN_BLOCK_SIZE", float("inf"))


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slower integration tests")
    parser.addoption("--ecosystem", action="store_true", help="also run tests/ecosystem")


def pytest_ignore_collect(collection_path, config):
    """Those tests need packages that hold PyMC back, so they have an environment of their own."""
    if collection_path.name == "ecosystem" and not config.getoption("--ecosystem"):
        return True


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        for item in items:
            if "full" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs --full"))
