import pytest
from support.ranks import Ranks


@pytest.fixture(scope="package", params=[2, 4])
def ranks(request, tmp_path_factory):
    processes = Ranks(request.param, tmp_path_factory.mktemp("ranks"))
    yield processes
    processes.close()
