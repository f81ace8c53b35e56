from eagerlayout.tools import supported_ops
from tests.processes import REPOSITORY


def test_the_page_is_current():
    remedy = "run: python -m eagerlayout.tools.supported_ops > docs/supported-ops.md"
    assert (REPOSITORY / "docs" / "supported-ops.md").read_text() == supported_ops.page(), remedy
