import pytest

from eagerlayout import runtime


@pytest.fixture(autouse=True)
def fresh_rules():
    """An op that returns an undeclared alias for one odd sample runs as stock eager from then on."""
    yield
    runtime.start().extension.forget_rules()
