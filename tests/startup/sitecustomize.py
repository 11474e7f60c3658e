"""Makes the garbage collector run seldom, in the tests and in every Python process that they start.

Its sweeps of torch's million objects, during the import and at exit, take a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(50_000, 10, 30)
atexit.register(gc.freeze)
