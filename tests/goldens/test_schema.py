import itertools
import json

import jsonschema

from ckptstructs.formats.opening import opened
from tests.goldens.specimen import FOLDER
from tests.support import REPOSITORY


def test_all_json_fits_the_published_schema():
    schemas = json.loads((REPOSITORY / "docs/schema.json").read_text())["$defs"]
    names = {
        "_NOTES": "notes",
        "_RECORD": "record",
        "_SETTINGS": "settings",
        "_PROCESSES": "processes",
        "-json": "state",
    }
    dialect = jsonschema.validators.validator_for({})
    dialect.check_schema({"$defs": schemas})
    seen = set()
    for index in FOLDER.rglob("*.index"):
        with opened(index) as file:
            for key, (end, name) in itertools.product(file.tensors, names.items()):
                if key.endswith(end):
                    seen.add(name)
                    schema = {"$defs": schemas, "$ref": f"#/$defs/{name}"}
                    dialect(schema).validate(json.loads(file.read_text(key)))

    assert seen == set(names.values())
