import pytest

from eagerlayout.runtime import process


@pytest.fixture(autouse=True)
def fresh_rules():
    """An op that returns an undeclared alias for one odd sample runs as stock eager from then on."""
    yield
    process.start().extension.forget_rules()
