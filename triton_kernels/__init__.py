"""Our Triton kernels, which are imported as `fused_vendor.triton_kernels`.

Triton publishes a top-level package of this name, and vLLM takes its own copy only if it finds none. With a
checkout on Python's path this folder would be found in their place, so under that name it hands over to them.
"""

import importlib.util
import sys
from pathlib import Path


def _hand_over() -> None:
    places = [each for each in sys.path if not Path(each, "cpp", "native_fused").is_dir()]  # no checkout
    if vllm := importlib.util.find_spec("vllm"):
        places += [str(Path(each, "third_party")) for each in vllm.submodule_search_locations or ()]
    spec = next(filter(None, (finder.find_spec(__name__, places) for finder in sys.meta_path)), None)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)
    sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "triton_kernels":
    _hand_over()
