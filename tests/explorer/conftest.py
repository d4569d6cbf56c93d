import pytest

import sgdjax as sj


@pytest.fixture(scope="session")
def usual_page():
    return sj.playground()
