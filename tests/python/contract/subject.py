"""The library under test. With CONTRACT_SUBJECT=monarch, `import danaus` gives the real Monarch."""

import importlib
import os
import sys

ON_MONARCH = os.environ.get("CONTRACT_SUBJECT") == "monarch"

if ON_MONARCH:
    for part in ("", ".actor", ".config", ".rdma", ".spmd", ".tools", ".tools.network"):
        sys.modules[f"danaus{part}"] = importlib.import_module(f"monarch{part}")
    from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError

    sys.modules["danaus.actor"].SupervisionError = SupervisionError
