import sys

from ckptstructs.cli.main import main

sys.exit(main())
