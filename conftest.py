import gc
import os

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings

import jaxopt_lite as jo

jax.config.update("jax_num_cpu_devices", 8)
# The tests compare float32 results; a GPU's default matrix product has lower precision.
jax.config.update("jax_default_matmul_precision", "highest")
settings.register_profile(
    "quick", max_examples=3, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Hugging Face's mirrors set a timeout of decades, which overflows a socket's. Use a short one.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

END_TO_END_MODULES = ("test_examples.py", "test_types.py")
REPRESENTATIVE_OPTIMIZERS = ("sgd", "adamw", "adafactor", "shampoo")
"""One each with one moment, two moments, factored moments and matrix statistics."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="omit the end-to-end modules, and disable LLVM optimizations")


def pytest_configure(config):
    # Most of the time goes into compiling small programs, many of which several tests need.
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    if config.getoption("quick"):
        jax.config.update("jax_traceback_in_locations_limit", 0)
        # These change how machine code is generated for XLA's loops.
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("quick") and collection_path.name in END_TO_END_MODULES) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Convert the markers `optimizer_product` and `slow_after_first_case` to `slow`, before `-m` selects tests."""
    seen_keys = set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        optimizer_name = parameters.get("name") if item.get_closest_marker("optimizer_product") else None
        key = item.nodeid.partition("[")[0], optimizer_name
        is_later_case = item.get_closest_marker("slow_after_first_case") and key in seen_keys
        if is_later_case or optimizer_name not in (None, *REPRESENTATIVE_OPTIMIZERS):
            item.add_marker("slow")
        seen_keys.add(key)


def pytest_collection_finish():
    # Tracing makes millions of short-lived objects, and each full collection would go through all imported modules.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def add_doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jo=jo)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Thousands of compiled programs would exhaust the process's memory maps."""
    yield
    if len(jax.devices()[0].client.live_executables()) > 700:
        jax.clear_caches()
        gc.collect()
