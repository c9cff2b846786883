import pytest


@pytest.fixture(params=["kernels", "reference"])
def anywhere(request):
    """A device on which the drop-ins launch their kernels, and then one on which they run the reference."""
    return request.getfixturevalue("device") if request.param == "kernels" else "cpu"
