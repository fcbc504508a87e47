import os
import sys
import warnings

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a backbone to download

import torch
import transformers

from bench.coverage.run import main

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills `torch.empty`, so that two runs compare
    torch.set_num_threads(1)  # idle threads spin, which would count against the time limit
    sys.exit(main())
