"""The options that XLA says it was given."""

import jax
import pytest

from tests.support import Command

SCRIPT = """
from qfleet.system.xla import jit_for_one_thread

def double(x):
    return 2 * x

assert jit_for_one_thread(double)(3.0) == 6
"""


@pytest.mark.skipif(jax.__version_info__ < (0, 7), reason="its level is left alone")
@pytest.mark.parametrize(("flag", "level"), [("", 1), ("--xla_backend_optimization_level=2", 2)])
def test_a_small_program_is_lightly_optimised_unless_the_user_says_otherwise(flag, level, tmp_path):
    env = {"XLA_FLAGS": f"--xla_dump_to=dump {flag}", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with Command(tmp_path, "-c", SCRIPT, env=env) as command:
        assert command.finish() == 0
    (options,) = tmp_path.glob("dump/*double.debug_options")
    assert f"xla_backend_optimization_level: {level}" in options.read_text()
    assert "xla_cpu_multi_thread_eigen: false" in options.read_text()
