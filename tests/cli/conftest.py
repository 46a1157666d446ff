import json

import pytest

from ckptstructs.cli.main import main


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code
        out, err = capsys.readouterr()
        assert bool(out) != bool(err) or "-o" in arguments
        return json.loads(out) if "--json" in arguments and out else out + err

    return run
