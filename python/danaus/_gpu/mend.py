"""For a template to import first, in case a later import starts the driver."""

import os

from danaus._gpu import masks

os.environ.update(masks.mended())
