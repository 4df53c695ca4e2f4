"""Times attention with its gradients, beside eager PyTorch and `torch.compile`.

The specialist is `scaled_dot_product_attention`. Times are microseconds in a back-to-back loop, and each result is
checked against PyTorch's. A GPU takes bfloat16, and a CPU takes shorter cases in float32. The exit status is 1 if fusec
failed a case.
"""

import sys

from benchmarks.beside_pytorch import from_suite, main

NAMES = ("attention", "causal-attention", "biased-attention")
CASES = {name: from_suite(name, differentiated=(0, 1, 2)) for name in NAMES}

if __name__ == "__main__":
    sys.exit(main("attention", __doc__, CASES, ("specialist", "fusec")))
