"""Runs nvcc, and fails where ptxas only mentions that it has made a kernel slow.

A serialised wgmma or a spill depends on the compiler's version, so only the release that the kernels are tuned with
is held to this. With another, the same messages are warnings.
"""

import re
import subprocess
import sys

SLOW = re.compile(r"wgmma.*serialized|setmaxnreg.*ignored|Registers are spilled")
TUNED_WITH = "release 13.0"

done = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
print(done.stdout, end="")
slow = SLOW.search(done.stdout)
if slow and TUNED_WITH in subprocess.run([sys.argv[1], "--version"], capture_output=True, text=True).stdout:
    sys.exit(f"error: ptxas made a kernel slow ({slow[0]})")
sys.exit(done.returncode)
