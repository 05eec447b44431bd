import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from moecheck import interpreter
from moecheck.plugin import hooks
from moecheck.system.device import describe_device, pick_device
from moecheck.system.host import GC_THRESHOLD, format_bytes, parse_bytes
from moecheck.system.memory import MemoryBudget
from tests import commands

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, as is always done on a GPU")
    if not pluginmanager.has_plugin("moecheck"):  # in a checkout that is not installed
        pluginmanager.register(hooks, "moecheck")


def pytest_configure(config):
    gc.set_threshold(GC_THRESHOLD)
    if hasattr(config, "workerinput"):
        config.memory_limit = config.workerinput["memory_limit"]
        threads = max(1, len(os.sched_getaffinity(0)) // config.workerinput["workercount"])
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)
    else:  # measured once, before any worker has taken a part of it
        chosen = config.getoption("moecheck_memory")
        config.memory_limit = parse_bytes(chosen) if chosen else MemoryBudget.of(pick_device()).limit


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["memory_limit"] = node.config.memory_limit


def pytest_report_header(config):
    return f"device: {describe_device(pick_device())}; memory budget {format_bytes(config.memory_limit)}"


def pytest_collection_modifyitems(items):
    """Each share of the declared cases takes the interpreter half a minute. One of the eight is run every time."""
    for item in items:
        if "[declared-" in item.name and not item.name.endswith("-0]"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.path.name.startswith("test_watch_"))  # last, the longest would run alone


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and not (item.config.getoption("slow") or torch.cuda.is_available()):
        pytest.skip("slow: --slow runs it")


@pytest.fixture
def moecheck(tmp_path):
    return functools.partial(commands.run, tmp_path)


@pytest.fixture(scope="session")
def device():
    if not torch.cuda.is_available():
        interpreter.enable()
    return pick_device()


@pytest.fixture(scope="session")
def budget(request, device):
    return MemoryBudget.of(device, request.config.memory_limit)
