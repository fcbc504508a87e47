import sys
import warnings

import torch
import transformers

from bench.coverage.run import main

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills `torch.empty`, so that two runs compare
    sys.exit(main())
