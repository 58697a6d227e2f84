import pytest

from tests.support.cluster.namespace import LAUNCH, namespace
from tests.support.cluster.runs import STEPS, Run
from tests.support.cluster.slurm import two_nodes


@pytest.fixture(scope="package")
def daemons():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def slurm(daemons):
    yield daemons
    daemons.clear()


@pytest.fixture
def run(tmp_path, tiny_model):
    return Run(tmp_path).write(tiny_model())


@pytest.fixture(scope="package")
def one_node_results(tmp_path_factory, tiny_model):
    """Of an unbroken run with two ranks on one node."""
    run = Run(tmp_path_factory.mktemp("one-node")).write(tiny_model())
    with namespace() as machine:
        machine.run(LAUNCH / "single_node.sh", run.config, RANKS_PER_NODE=2)
    assert len(run.metrics()) == STEPS
    assert all(line["grad_norm"] > 0 for line in run.metrics())
    return run.results()
