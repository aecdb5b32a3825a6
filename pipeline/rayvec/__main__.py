import sys

from rayvec.cli.main import main

sys.exit(main())
