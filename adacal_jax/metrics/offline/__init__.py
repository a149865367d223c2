"""The metrics in float64 NumPy, for reports.

A report computes each metric once, so compiling it would cost more than it saves. These modules share their
formulas with the jitted metrics, and `tests/metrics/test_offline.py` checks that the two forms agree.
"""
