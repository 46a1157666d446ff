import importlib.util

# torch stays out of the other stacks, which import these files to choose their tests.
if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["test_*.py"]
