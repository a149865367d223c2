"""How hard XLA optimises in the tests. Most of their programs run for milliseconds and compile for seconds.

`XLA_FLAGS=` in the environment compiles them as users' programs are.
"""

from importlib import metadata

_JAXLIB = tuple(map(int, metadata.version("jaxlib").split(".")[:2]))

QUICK_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
# For `jax.jit` of a simulation, which runs for longer than it compiles.
FULL_OPTIONS = {"xla_backend_optimization_level": 3}

if _JAXLIB < (0, 11):  # The older code generator compiles three times as fast. Later releases lack it.
    QUICK_FLAGS += " --xla_cpu_use_fusion_emitters=false"
    FULL_OPTIONS["xla_cpu_use_fusion_emitters"] = True
