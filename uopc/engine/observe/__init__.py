"""What DEBUG, DUMP, FIND_NAN, `explain` and profiles report.

When a plan is made, attribution.py notes which graph nodes each kernel computes. When a run is
observed, the origins of that run's nodes turn these into the user's source lines, and the plan
launches one kernel at a time, and passes each time on to debug.py and to the open profiles
(recorder.py). aggregate.py sums a profile into the public records of records.py.
"""
