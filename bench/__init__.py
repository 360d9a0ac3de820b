"""Times uopc beside other libraries: `python -m bench` and `python -m bench.overhead`."""
