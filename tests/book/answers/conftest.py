# The files here are cells that test_checks.py runs inside a notebook. They cannot be imported.
collect_ignore_glob = ["*.py"]
