import pytest
from ranks import PATIENCE, Ranks


@pytest.fixture(scope="session")
def on_two_ranks():
    """These libraries change their process for good, and are slow to import. So the cases share a pair of their own."""
    ranks = Ranks()
    yield lambda function, *args: ranks.run(2, function, args, {}, 120 * PATIENCE)
    ranks.close()
